"""What cannot work is named early, and is never tried."""

import os
import shutil
import subprocess
import sys

import pytest

from reprise_proto.errors import RepriseError

pytestmark = pytest.mark.gpu

CASES = {
    "managed": (["--managed=32"], lambda node: None, "managed", "cudaMalloc"),
    "little-managed": (["--managed=2"], lambda node: None, "managed", "cudaMalloc"),
    "nccl-memory": (["--nccl=memory"], lambda node: None, "NCCL", "--notify"),
    "nccl-socket": (["--nccl=socket"], lambda node: None, "NCCL", "--notify"),
    "mps": ([], lambda node: node.fault("nvml", "mps"), "MPS", "--gres=gpu"),
    "mig": ([], lambda node: node.configure(mig=[0]), "MIG", "whole GPU"),
    "old": ([], lambda node: node.configure(driver="550.54.14"), "550.54.14", "570"),
}

WITHOUT_A_GPU = """
import contextlib, os, sys
from reprise_agent.gpu.steps import Gpus

def never(*arguments):
    sys.exit("it did something")

gpus = Gpus(never, None, False)
assert (gpus.obstacles([os.getpid()]), gpus.memory_in_use([os.getpid()])) == ([], 0)
with gpus.suspended(lambda: [os.getpid()], never, never) as suspension:
    assert (suspension.state.ByteSize(), suspension.criu_arguments) == (0, [])
assert gpus.misfits(suspension.state, {"CUDA_VISIBLE_DEVICES": "0"}) == []
with gpus.restoring(suspension.state, {}, never) as restoration:
    assert restoration.criu_arguments == []
    restoration.resume({}, never)
assert not {"cuda", "pynvml"} & sys.modules.keys()
"""


@pytest.mark.parametrize(("options", "arrange", "what", "cure"), CASES.values(), ids=CASES)
def test_obstacle(start, node, gpus_on, options, arrange, what, cure):
    arrange(node)
    job, gpus = start(node, *options), gpus_on(node)
    (obstacle,) = gpus.obstacles(job.pids())
    assert f"rank0 (pid {job.pid_of('rank0')})" in obstacle.what
    assert what in obstacle.what
    assert cure in obstacle.cure
    with pytest.raises(RepriseError, match=what), job.suspended(gpus):
        pass
    assert node.calls() == []
    job.advance(2)


def test_an_old_driver_is_named_before_the_job_touches_it(start, node, gpus_on):
    node.configure(driver="550.54.14")
    (obstacle,) = gpus_on(node).obstacles(start(node, "--late", visible="0").pids())
    assert "550.54.14" in obstacle.what


def test_a_cuda_job_is_left_alone_if_nvml_is_missing(start, node, gpus_on, standin, tmp_path):
    job, gpus = start(node), gpus_on(node)
    shutil.copy(standin.folder / "libcuda.so.1", tmp_path)
    os.environ["LD_LIBRARY_PATH"] = str(tmp_path)  # `gpus_on` puts it back.
    (obstacle,) = gpus.obstacles(job.pids())
    assert "REPRISE_LD_LIBRARY_PATH" in obstacle.cure
    with pytest.raises(RepriseError, match="cannot load NVML"), job.suspended(gpus):
        pass
    assert node.calls() == []


def test_a_job_with_another_libcuda_is_left_alone(start, node, gpus_on, standin):
    job = start(node, prefix=["env", f"LD_LIBRARY_PATH={standin.folder}/compat"])
    (obstacle,) = gpus_on(node).obstacles(job.pids())
    assert "libcuda 590.44.01, and Reprise would call it with libcuda 580.95.05" in obstacle.what
    with pytest.raises(RepriseError, match="libcuda"), job.suspended(gpus_on(node)):
        pass
    assert node.calls() == []
    os.environ["LD_LIBRARY_PATH"] = f"{standin.folder}/compat:{standin.folder}"
    assert gpus_on(node).obstacles(job.pids()) == []


def test_an_ordinary_job_has_none(start, node, gpus_on):
    node.configure(mig=[1])
    job = start(node, "--ranks=2", "--workers=2", "--monitor", visible="0")
    assert gpus_on(node).obstacles(job.pids()) == []
    assert gpus_on(node).memory_in_use(job.pids()) == 4 << 20
    assert node.calls() == []


def test_a_job_without_a_gpu_starts_and_imports_nothing(node, standin):
    env = {"PATH": os.environ["PATH"], **standin.env}
    subprocess.run([*node.enter, sys.executable, "-c", WITHOUT_A_GPU], env=env, check=True)

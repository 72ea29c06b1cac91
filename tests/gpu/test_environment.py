"""Which CUDA_VISIBLE_DEVICES a job would pass on after a restore."""

import contextlib
import subprocess
import sys

import pytest

from reprise_agent.gpu.environment import remembered

pytestmark = pytest.mark.gpu

ECHO = "print(input(), flush=True); input()"
PROGRAMS = {
    "stage": [sys.executable, "-c", ECHO],
    "srun": [sys.executable, "-c", ECHO, "reprise_shim.slurm.srun"],
    "bash": ["/bin/bash", "-c", "read; echo; read"],
}


@pytest.mark.parametrize(
    ("script", "others", "expected"),
    [
        (False, [("stage", "1")], "0"),
        (True, [("bash", "0"), ("srun", "0")], ""),
        (True, [("bash", "0"), ("stage", None)], ""),
        (True, [("bash", "0"), ("stage", "2"), ("stage", "3,2")], "2,3"),
    ],
)
def test_only_a_batch_script_follows_its_allocation(script, others, expected):
    with contextlib.ExitStack() as stack:
        pids = []
        for program, visible in [("stage", "0"), *others]:
            env = {"_REPRISE_ALLOCATION": "A=1"} if script else {}
            env |= {"CUDA_VISIBLE_DEVICES": visible} if visible else {}
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
            process = stack.enter_context(subprocess.Popen(PROGRAMS[program], env=env, **pipes))
            stack.callback(process.kill)
            process.stdin.write(b"\n")
            assert process.stdout.readline()
            pids.append(process.pid)
        assert remembered(pids) == expected

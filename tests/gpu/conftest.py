import contextlib
import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from reprise_agent.gpu.driver import Patience
from reprise_agent.gpu.steps import Gpus
from tests.gpu.bench import Job
from tests.gpu.standin import GpuNode, build


@pytest.fixture(scope="session")
def standin():
    with tempfile.TemporaryDirectory(prefix="reprise-standin-", dir="/var/tmp") as folder:
        yield build(Path(folder))


@pytest.fixture
def new_node():
    """Makes a node with that many GPUs, and no network."""
    with contextlib.ExitStack() as stack:

        def make(count=2):
            # CRIU probes TCP on the loopback, and keeps what it learns in /run.
            script = "ip link set lo up; mount -n -t tmpfs tmpfs /run; exec cat"
            argv = ["unshare", "--mount", "--net", "sh", "-ec", script]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            holder = stack.enter_context(subprocess.Popen(argv, bufsize=0, **pipes))
            holder.stdin.write(b"\n")
            assert holder.stdout.readline()
            return stack.enter_context(contextlib.closing(GpuNode(holder.pid, count)))

        yield make


@pytest.fixture
def node(new_node):
    return new_node()


@pytest.fixture
def start(standin, new_node, tmp_path):
    """Starts the stand-in's job on a node, and lets it take its first step."""
    jobs = []

    def start(node, *options, visible=None, prefix=()):
        env = standin.env | ({} if visible is None else {"CUDA_VISIBLE_DEVICES": visible})
        job = Job(tmp_path / f"job{len(jobs)}")
        jobs.append(job)
        job.start([*prefix, *node.enter], [standin.job, job.folder, *options], env)
        job.advance(1)
        return job

    yield start
    for job in jobs:
        job.kill()


@pytest.fixture
def undisturbed(start, new_node):
    """What the job prints with these options when it is left alone."""
    return lambda *options: start(new_node(), *options).finish()


@pytest.fixture
def back_end():
    return "bindings"


@pytest.fixture
def gpus_on(standin, back_end, monkeypatch):
    """Makes the `Gpus` of a node. Every process that it starts must have ended with the test."""
    monkeypatch.setitem(os.environ, "LD_LIBRARY_PATH", str(standin.folder))
    started = []

    def make(node, *, prefix=(), may_raise_memory=False, spool=None, **patience):
        def spawn(argv, env):
            pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
            started.append(subprocess.Popen([*prefix, *node.enter, *argv], env=env, **pipes))
            return started[-1]

        program = standin.program if back_end == "program" else None
        return Gpus(spawn, program, may_raise_memory, Patience(**patience), spool)

    yield make
    assert all(process.poll() is not None for process in started)

"""The stand-in's job on the bench: no agent, and a plain CRIU that writes to a folder."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from reprise_agent.criu.install.locate import find_criu
from testbed import wait_until

both_back_ends = pytest.mark.parametrize("back_end", ["bindings", "program"])

# It reaps orphans at once: a zombie would keep its pid from the restored process.
_REAPER = """
import contextlib, ctypes, os, subprocess, sys
ctypes.CDLL(None).prctl(36, 1)
os.chdir(sys.argv[1])
with open("output", "a") as output, open("/dev/null") as null:
    first = subprocess.Popen(
        sys.argv[2:], stdin=null, stdout=output, stderr=output, start_new_session=True
    )
print(first.pid, flush=True)
print(first.wait(), flush=True)
with contextlib.suppress(ChildProcessError):
    while os.wait():
        pass
"""


def no_phase(name):
    return contextlib.nullcontext()


class Streams(dict):
    """An image in memory."""

    def __bool__(self):
        return True

    def add_pieces(self, name, size, pieces):
        self[name] = b"".join(map(bytes, pieces))
        assert len(self[name]) == size

    def store_ahead(self, fd, offset, size):
        self[offset] = os.pread(fd, size, offset)

    def read(self, name):
        yield memoryview(self[name])

    def fill_staged(self, pid, *, frozen):
        pass


class Progress:
    """The folder through which a test paces the stand-in's job, and learns where it ran."""

    def __init__(self, folder: Path):
        self.folder = folder
        folder.mkdir()
        folder.chmod(0o777)
        self.allow(0)

    def allow(self, step):
        # In place and in one write: a checkpoint may catch the job with this file open.
        allowed = os.open(self.folder / "allowed", os.O_WRONLY | os.O_CREAT, 0o644)
        os.write(allowed, b"%4d" % step)
        os.close(allowed)

    def log(self, name="rank0"):
        path = self.folder / f"{name}.log"
        return path.read_text().splitlines() if path.exists() else []

    def gpus(self, name="rank0"):
        """Those on which it took its latest step."""
        return self.log(name)[-1].split()


class Job(Progress):
    def start(self, enter, argv, env):
        self._reaper = self._reaped(enter, [sys.executable, "-E", "-S", *argv], env)
        self.pid = int(self._reaper.stdout.readline())

    def pids(self):
        return [self.pid, *(child.pid for child in psutil.Process(self.pid).children(True))]

    def pid_of(self, name):
        return next(pid for pid in self.pids() if psutil.Process(pid).name() == name)

    def output(self):
        return (self.folder / "output").read_text()

    def advance(self, step):
        self.allow(step)
        wait_until(lambda: f"step {step}:" in self.output(), 30, f"step {step}")

    def finish(self):
        self.advance(6)
        self._reaper.communicate(timeout=30)
        return self.output()

    def kill(self):
        if self._reaper.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
            self._reaper.communicate(timeout=30)

    def suspended(self, gpus, journal=lambda text: None, environment=None, sink=None):
        return gpus.suspended(self.pids, journal, no_phase, environment, sink=sink)

    def dump(self, node, arguments=()):
        """Returns CRIU's errors if it refused, and otherwise ends the job."""
        argv = [*node.enter, *self._criu("dump", f"--tree={self.pid}", *arguments)]
        if subprocess.run(argv, timeout=60).returncode:
            return self._errors("dump")
        self._reaper.communicate(timeout=30)
        return None

    def evict(self, gpus, node, environment=None, sink=None):
        with self.suspended(gpus, environment=environment, sink=sink) as suspension:
            assert self.dump(node, suspension.criu_arguments) is None
            suspension.job_ended()
        return suspension.state

    def restore(self, gpus, node, state, environment, source=None):
        with gpus.restoring(state, environment) as restoration:
            argv = self._criu("restore", "--restore-detached", *restoration.criu_arguments)
            self._reaper = self._reaped(node.enter, argv, {})
            self._reaper.stdout.readline()
            assert int(self._reaper.stdout.readline()) == 0, self._errors("restore")
            restoration.resume({pid: pid for pid in self.pids()}, no_phase, source=source)
            restoration.open_gates()

    def _reaped(self, enter, argv, env):
        command = [*enter, sys.executable, "-I", "-S", "-c", _REAPER, self.folder, *argv]
        env = {"PATH": os.environ["PATH"], **env}
        return subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True)

    def _criu(self, verb, *arguments):
        shared = ["--no-default-config", "--manage-cgroups=ignore", f"--log-file={verb}.txt"]
        folders = [f"--images-dir={self.folder}", f"--libdir={self.folder}"]
        return [*find_criu().command, verb, *shared, *folders, "--file-locks", *arguments]

    def _errors(self, verb):
        lines = (self.folder / f"{verb}.txt").read_text().splitlines()
        return "\n".join(line for line in lines if "Error" in line)

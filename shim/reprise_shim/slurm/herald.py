"""Carrying the signal of `--notify` to the ranks that Slurm has started, on every node.

`srun` would pass it to its tasks alone, and most tasks are launchers or shells that die of it. So a
signaller runs on each node. It reads one request a line, and answers each with a number: how many
processes handle the signal, and once it has warned them, that they are gone.

The module's name stays, since a shim from before an upgrade starts it by that name.
"""

import contextlib
import os
import queue
import signal
import sys
import threading
import time

from reprise_core.linux import processes
from reprise_proto.errors import RepriseError
from reprise_shim import signal_targets
from reprise_shim.slurm import nodes

STEP_LAUNCHERS = frozenset({"srun"})

_LOOK, _WARN = "look", "warn"
_ANSWER_SECONDS = 15
_TICK_SECONDS = 0.1


class RankSignallers:
    """They exit when the shim ends, or at `close`."""

    def __init__(self, number: int) -> None:
        if "SLURM_JOB_NUM_NODES" not in os.environ or "SLURM_HET_SIZE" in os.environ:
            raise RepriseError("this is no Slurm job of one part.")
        self._count = int(os.environ["SLURM_JOB_NUM_NODES"])
        argv = [sys.executable, "-I", "-m", __name__, str(number)]
        self._srun = nodes.start_on(self._count, ["--gres=none"], argv, {})
        self._answers: queue.Queue[int | None] = queue.Queue()
        threading.Thread(target=self._listen, daemon=True).start()

    def look(self) -> int:
        self._send(_LOOK)
        deadline, found = time.monotonic() + _ANSWER_SECONDS, 0
        for _ in range(self._count):
            answer = None
            with contextlib.suppress(queue.Empty):
                answer = self._answers.get(timeout=max(0, deadline - time.monotonic()))
            if answer is None:
                self.close()
                raise RepriseError("a step on every node could not be started.")
            found += answer
        return found

    def warn(self) -> None:
        self._send(_WARN)

    @property
    def waiting(self) -> bool:
        return self._answers.qsize() < self._count and self._srun.poll() is None

    def close(self) -> None:
        assert self._srun.stdin
        with contextlib.suppress(BrokenPipeError):
            self._srun.stdin.close()

    def _send(self, word: str) -> None:
        assert self._srun.stdin
        with contextlib.suppress(BrokenPipeError):
            os.write(self._srun.stdin.fileno(), f"{word}\n".encode())

    def _listen(self) -> None:
        for line in self._srun.stdout or ():
            if line.strip().isdigit():
                self._answers.put(int(line))
        self._answers.put(None)


def _tasks() -> list[int]:
    """Of the job's other steps on this node."""
    own, found = processes.environment(os.getpid()), set()
    for pid in processes.owned_by(os.getuid()):
        theirs = processes.environment(pid)
        here = all(theirs.get(name) == own[name] for name in (b"SLURM_JOB_ID", b"SLURMD_NODENAME"))
        if here and theirs.get(b"SLURM_STEP_ID") not in (None, own[b"SLURM_STEP_ID"]):
            found.add(pid)
    return [pid for pid in found if found.isdisjoint(processes.ancestry(pid)[1:])]


def _serve(number: int) -> None:
    for meant_for_job in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(meant_for_job, signal.SIG_IGN)
    found, held = signal_targets.SignalTargets(), []
    for request in map(str.strip, sys.stdin):
        if request == _LOOK:
            found = signal_targets.find(_tasks(), number, STEP_LAUNCHERS)
        else:
            held, warned = found.shells, found.warn(number)
            while any(process.alive() for process in warned):
                time.sleep(_TICK_SECONDS)
        print(len(found.pids), flush=True)
    # Only now: a task that fails may take the ranks on other nodes with it.
    signal_targets.send(held, signal.SIGKILL)


if __name__ == "__main__":
    _serve(int(sys.argv[1]))

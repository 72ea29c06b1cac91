"""The processes that talk to the driver. None is waited for without a time-out."""

import contextlib
import os
import select
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence

Child = subprocess.Popen[bytes]
Spawn = Callable[[Sequence[str], Mapping[str, str]], Child]
"""Starts a command with three pipes, as the job's user and in the job's cgroups."""

_LONGEST_OUTPUT = 1 << 20
_LOOK_SECONDS = 0.25


class Deadline:
    """A time-out that begins anew whenever `progress` gives another value."""

    def __init__(self, seconds: float, progress: Callable[[], object] = lambda: None) -> None:
        self._seconds = seconds
        self._progress = progress
        self._last = progress()
        self._end = time.monotonic() + seconds

    def renew(self) -> None:
        self._end = time.monotonic() + self._seconds

    def left(self) -> float:
        if (now := self._progress()) != self._last:
            self._last, self._end = now, time.monotonic() + self._seconds
        return max(0, self._end - time.monotonic())


def start(spawn: Spawn, argv: Sequence[str]) -> Child:
    # CUDA_VISIBLE_DEVICES is left out on purpose: a device map names every GPU that can be opened.
    inherited = ("PATH", "LD_LIBRARY_PATH")
    return spawn(argv, {name: os.environ[name] for name in inherited if name in os.environ})


def read(child: Child, deadline: Deadline, *, line: bool) -> tuple[bytes, bytes]:
    """Its stdout and stderr, to their end or to the end of one line of stdout.

    Raises TimeoutError at `deadline`, but still takes what had been written by then.
    """
    assert child.stdout
    assert child.stderr
    stdout, stderr = child.stdout.fileno(), child.stderr.fileno()
    output = {stdout: b"", stderr: b""}
    poller = select.poll()
    for pipe in output:
        poller.register(pipe, select.POLLIN)
    open_pipes = len(output)
    while open_pipes and not (line and output[stdout].endswith(b"\n")):
        ready = poller.poll(1000 * min(left := deadline.left(), _LOOK_SECONDS))
        if not (ready or left) or sum(map(len, output.values())) > _LONGEST_OUTPUT:
            raise TimeoutError
        for pipe, _ in ready:
            output[pipe] += (data := os.read(pipe, 65536))
            if not data:
                poller.unregister(pipe)
                open_pipes -= 1
    return output[stdout], output[stderr]


def end(children: Sequence[Child]) -> None:
    for child in children:
        child.kill()
    for child in children:
        # One that is stuck inside the kernel's driver dies only when it comes out.
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(2)
        for pipe in (child.stdin, child.stdout, child.stderr):
            if pipe:
                with contextlib.suppress(BrokenPipeError):
                    pipe.close()


def last_line(output: bytes) -> str:
    return output.decode(errors="replace").strip().rpartition("\n")[2]

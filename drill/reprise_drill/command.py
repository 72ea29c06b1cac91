"""The drill of a command: run it plainly, then again with an eviction halfway, and compare."""

import math
import os
import secrets
import signal
import subprocess
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple

from reprise_core.settings import Settings
from reprise_drill import runs
from reprise_drill.interruptions import deferred
from reprise_drill.verdicts import Verdict
from reprise_proto.errors import EXIT_STOPPED, Cause, RepriseError
from reprise_proto.v1.agent_pb2 import JobName
from reprise_shim import launch
from reprise_shim.reporter import Reporter


@dataclass
class CommandResult:
    verdict: Verdict
    why: str
    checkpoint: dict[str, Any] = field(default_factory=dict)
    restore: dict[str, Any] = field(default_factory=dict)


class _Halfway(NamedTuple):
    """Whichever comes first."""

    seconds: float
    printed_bytes: float


def drill(settings: Settings, command: Sequence[str], say: Reporter) -> CommandResult:
    command = command or runs.BUILT_IN
    if unstartable := launch.why_unstartable(command):
        raise RepriseError(unstartable.why, cause=Cause.INVALID_ARGUMENT)
    job = JobName(name=f"drill-{secrets.token_hex(4)}", store=settings.store_location)
    say("running the command without interruption.")
    began = time.monotonic()
    expected = _plain(command)
    # The built-in job prints at an even pace, and on a busy machine two runs differ in length.
    printed = len(expected[1]) / 2 if command is runs.BUILT_IN else math.inf
    halfway = _Halfway((time.monotonic() - began) / 2, printed)
    say("running it again, to evict it halfway and continue it.")
    try:
        return _evicted(runs.wrapped(settings, job, command), command, expected, halfway)
    finally:
        with deferred():
            runs.remove(settings, [job.name], say)


def _evicted(
    wrapped: list[str], command: Sequence[str], expected: tuple[int, bytes], halfway: _Halfway
) -> CommandResult:
    with _Attempt(wrapped) as first:
        first.evict_at(halfway)
    if first.failure() and not first.told("started"):
        return CommandResult("inconclusive", f"The job could not start: {first.failure()}")
    if failure := first.failure():
        return CommandResult("failed", failure)
    if first.status != EXIT_STOPPED or not first.told("stopped"):
        why = f"The command ended, with status {first.status}, before it could be evicted."
        if first.status != expected[0]:
            why += f" Its first run ended with {expected[0]}: it must be able to run twice."
        return CommandResult("inconclusive", why)
    checkpoint = first.told("stopped")["checkpoint"]
    with _Attempt(wrapped) as second:
        second.wait()
    if not second.told("continued"):
        return CommandResult("failed", second.failure() or "It started again.", checkpoint)

    restore = second.told("continued")["checkpoint"]
    if (second.status, first.output + second.output) == expected:
        why = "It went on from where it was frozen, and printed what an uninterrupted run prints."
        return CommandResult("passed", why, checkpoint, restore)
    if second.status != expected[0]:
        why = f"It continued, but ended with status {second.status} instead of {expected[0]}."
        return CommandResult("failed", why, checkpoint, restore)
    if _plain(command) != expected:
        why = "It continued to its end, but prints something else on each run even without Reprise."
        return CommandResult("inconclusive", why, checkpoint, restore)
    return CommandResult("failed", "It continued, but printed something else.", checkpoint, restore)


def _plain(command: Sequence[str]) -> tuple[int, bytes]:
    streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
    try:
        result = subprocess.run(command, env=runs.environment(), **streams)
    except OSError as error:
        raise RepriseError(f"cannot run {command[0]}: {error.strerror}.") from None
    return 128 - result.returncode if result.returncode < 0 else result.returncode, result.stdout


class _Attempt:
    """One `reprise run`. Leaving the block ends it."""

    status: int
    output: bytes

    def __init__(self, argv: list[str]) -> None:
        self._files: list[IO[bytes]] = [tempfile.TemporaryFile() for _ in range(2)]  # noqa: SIM115
        self._messages: list[dict[str, Any]] = []
        self._process = subprocess.Popen(
            argv,
            env=runs.environment(),
            stdin=subprocess.DEVNULL,
            stdout=self._files[0],
            stderr=self._files[1],
        )

    def __enter__(self) -> "_Attempt":
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self.status = self._process.wait()
        self.output = self._read(0)
        self._listen()
        for file in self._files:
            file.close()

    def wait(self) -> None:
        self._process.wait()

    def evict_at(self, moment: _Halfway) -> None:
        while self._process.poll() is None and not self.told("started"):
            self._pause()
        deadline = time.monotonic() + moment.seconds
        while self._process.poll() is None and time.monotonic() < deadline:
            if os.fstat(self._files[0].fileno()).st_size >= moment.printed_bytes:
                break
            time.sleep(0.02)
        self._process.send_signal(signal.SIGTERM)
        while self._process.poll() is None and not self.failure():
            self._pause()

    def told(self, event: str) -> dict[str, Any]:
        return next((message for message in self._messages if message["reprise"] == event), {})

    def failure(self) -> str:
        return str((self.told("error") or self.told("not-stopped")).get("text", ""))

    def _pause(self) -> None:
        time.sleep(0.02)
        self._listen()

    def _listen(self) -> None:
        self._messages = runs.messages(os.fsdecode(self._read(1)))

    def _read(self, index: int) -> bytes:
        fd = self._files[index].fileno()
        return os.pread(fd, os.fstat(fd).st_size, 0)

"""`reprise drill`: run a command plainly, then again with an eviction halfway, and compare."""

import contextlib
import json
import os
import re
import secrets
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from reprise_agent.settings import Settings
from reprise_proto.errors import EXIT_STOPPED, Cause, RepriseError
from reprise_proto.v1.agent_pb2 import JobName, RemoveRequest
from reprise_shim import asking, drill_job, inheritance, launch
from reprise_shim.voice import Voice

_MESSAGE = re.compile(rb'\{"reprise": .*\}$', re.M)


@dataclass
class Result:
    verdict: str
    """"passed", "failed", or "inconclusive" if the command cannot show it either way."""
    why: str
    checkpoint: dict[str, Any] = field(default_factory=dict)
    restore: dict[str, Any] = field(default_factory=dict)


def drill(settings: Settings, command: Sequence[str], say: Voice) -> Result:
    command = command or [sys.executable, "-I", drill_job.__file__]
    if unstartable := launch.why_unstartable(command):
        raise RepriseError(unstartable.why, cause=Cause.INVALID_ARGUMENT)
    job = JobName(name=f"drill-{secrets.token_hex(4)}", store=settings.store_location)
    say("running the command without interruption.")
    began = time.monotonic()
    expected = _plain(command)
    halfway = (time.monotonic() - began) / 2
    say("running it again, to evict it halfway and continue it.")
    try:
        return _evicted(_wrapped(settings, job, command), command, expected, halfway)
    finally:
        with contextlib.suppress(RepriseError):  # It may never have reached the store.
            request = RemoveRequest(job=job)
            asking.ask(settings, lambda agent: agent.call(agent.stub.Remove, request))


def _evicted(
    wrapped: list[str], command: Sequence[str], expected: tuple[int, bytes], halfway: float
) -> Result:
    with _Attempt(wrapped) as first:
        first.evict_after(halfway)
    if failure := first.failure():
        return Result("failed", failure)
    if first.status != EXIT_STOPPED or not first.told("stopped"):
        why = f"The command ended, with status {first.status}, before it could be evicted."
        if first.status != expected[0]:
            why += f" Its first run ended with {expected[0]}: it must be able to run twice."
        return Result("inconclusive", why)
    checkpoint = first.told("stopped")["checkpoint"]
    with _Attempt(wrapped) as second:
        second.wait()
    if not second.told("continued"):
        return Result("failed", second.failure() or "It started again.", checkpoint)

    restore = second.told("continued")["checkpoint"]
    if (second.status, first.output + second.output) == expected:
        why = "It went on from where it was frozen, and printed what an uninterrupted run prints."
        return Result("passed", why, checkpoint, restore)
    if second.status != expected[0]:
        why = f"It continued, but ended with status {second.status} instead of {expected[0]}."
        return Result("failed", why, checkpoint, restore)
    if _plain(command) != expected:
        why = "It continued to its end, but prints something else on each run even without Reprise."
        return Result("inconclusive", why, checkpoint, restore)
    return Result("failed", "It continued, but printed something else.", checkpoint, restore)


def _environment() -> dict[bytes, bytes]:
    """Outside any allocation, or the eviction would requeue the job that runs the drill."""
    unwanted = (b"SLURM_JOB_ID", b"REPRISE_TIME_LIMIT")
    return {k: v for k, v in inheritance.job_environment().items() if k not in unwanted}


def _plain(command: Sequence[str]) -> tuple[int, bytes]:
    streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
    try:
        result = subprocess.run(command, env=_environment(), **streams)
    except OSError as error:
        raise RepriseError(f"cannot run {command[0]}: {error.strerror}.") from None
    return 128 - result.returncode if result.returncode < 0 else result.returncode, result.stdout


def _wrapped(settings: Settings, job: JobName, command: Sequence[str]) -> list[str]:
    own = Path(sys.argv[0]).with_name("reprise")
    reprise = own if own.exists() else Path(sysconfig.get_path("scripts"), "reprise")
    flags = ["--json", "--no-fresh", "--every=never", f"--name={job.name}", f"--store={job.store}"]
    flags += [f"--config={settings.site}"] if settings.site else []
    flags += [f"--max-bandwidth={settings.max_bandwidth:f}"] if settings.max_bandwidth else []
    return [str(reprise), "run", *flags, "--", *command]


class _Attempt:
    """One `reprise run`. Leaving the block ends it."""

    status: int
    output: bytes

    def __init__(self, argv: list[str]) -> None:
        self._files: list[IO[bytes]] = [tempfile.TemporaryFile() for _ in range(2)]  # noqa: SIM115
        self._messages: list[dict[str, Any]] = []
        self._process = subprocess.Popen(
            argv,
            env=_environment(),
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

    def evict_after(self, seconds: float) -> None:
        while self._process.poll() is None and not self.told("started"):
            self._pause()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)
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
        self._messages = list(map(json.loads, _MESSAGE.findall(self._read(1))))

    def _read(self, index: int) -> bytes:
        fd = self._files[index].fileno()
        return os.pread(fd, os.fstat(fd).st_size, 0)

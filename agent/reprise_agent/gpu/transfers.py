"""One `exporter`, from the side of the worker. None of its waits is without a time-out."""

import contextlib
import fcntl
import json
import os
import select
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Self

from reprise_agent.gpu import children
from reprise_agent.gpu.children import Deadline, Spawn
from reprise_agent.gpu.driver import Code, DriverReply

BLOCK = 4 << 20

_SCRIPT = (sys.executable, "-I", str(Path(__file__).with_name("exporter.py")))
_PIPE_SIZE = 1 << 20


class TransferFailed(Exception):
    def __init__(self, code: int, detail: str = "") -> None:
        self.reply = DriverReply(code, detail=detail)


class Transfer:
    """`seconds` is for each step of the exporter, and for each block."""

    def __init__(self, spawn: Spawn, seconds: float, request: Mapping[str, object]) -> None:
        self._seconds = seconds
        self._child = child = children.start(spawn, [*_SCRIPT, json.dumps(request)])
        assert child.stdin
        assert child.stdout
        self._to, self._from = child.stdin.fileno(), child.stdout.fileno()
        os.set_blocking(self._to, False)
        for pipe in (self._to, self._from):
            with contextlib.suppress(PermissionError):  # It is only slower.
                fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_SIZE)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        children.end([self._child])

    def await_ready(self) -> None:
        self._answer()

    def begin(self) -> dict[str, int]:
        """Returns the bytes that it will give or take, by the UUID of their GPU."""
        self.send([memoryview(b"\n")])
        sizes = self._answer()
        self.send([memoryview(b"\n")])
        return sizes

    def receive(self, size: int) -> Iterator[memoryview]:
        """Each block is valid until the next is asked for."""
        buffer = memoryview(bytearray(BLOCK))
        for offset in range(0, size, BLOCK):
            rest = block = buffer[: size - offset]
            while rest:
                self._await(self._from, select.POLLIN)
                if not (count := os.readv(self._from, [rest])):
                    raise self._death()
                rest = rest[count:]
            yield block

    def send(self, blocks: Iterable[memoryview]) -> None:
        for block in blocks:
            done = 0
            while done < len(block):
                self._await(self._to, select.POLLOUT)
                try:
                    done += os.write(self._to, block[done:])
                except BrokenPipeError:
                    raise self._death() from None

    def complete(self, *, received: bool) -> None:
        if received:
            self.send([memoryview(b"\n")])
        self._answer()

    def _await(self, pipe: int, event: int) -> None:
        poller = select.poll()
        poller.register(pipe, event)
        if not poller.poll(1000 * self._seconds):
            raise TransferFailed(Code.HUNG)

    def _answer(self) -> dict[str, int]:
        line, complaint = self._read()
        with contextlib.suppress(ValueError, RecursionError):
            match json.loads(line):
                case {"code": 0, "sizes": dict(sizes)} if all(map(_is_size, sizes.values())):
                    return sizes
                case {"code": 0} as answer if len(answer) == 1:
                    return {}
                case {"code": int(code)} if code > 0:
                    raise TransferFailed(code)
        raise _died(complaint)

    def _death(self) -> TransferFailed:
        return _died(self._read()[1])

    def _read(self) -> tuple[bytes, bytes]:
        try:
            return children.read(self._child, Deadline(self._seconds), line=True)
        except TimeoutError:
            raise TransferFailed(Code.HUNG) from None


def _is_size(value: object) -> bool:
    return isinstance(value, int) and 0 <= value < 1 << 63


def _died(complaint: bytes) -> TransferFailed:
    said = children.last_line(complaint) or "the calling process died"
    return TransferFailed(Code.NOT_CALLED, said)

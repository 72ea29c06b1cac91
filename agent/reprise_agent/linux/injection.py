"""Making system calls in another process, which itself waits in one. Only on x86-64."""

import contextlib
import ctypes
import os
import platform
import signal
import time
from collections.abc import Iterator

from reprise_core.linux import syscalls

POSSIBLE = platform.machine() == "x86_64"
CLOSE, SEEK, OPEN, SHMCTL, DUP3 = 3, 8, 2, 31, 292

_CONTINUE, _GET, _SET, _DETACH, _TO_CALL = 7, 12, 13, 17, 24
_OPTIONS, _INTERRUPT, _MARK_CALLS = 0x4200, 0x4207, 1
_RESULT, _CALL, _NEXT, _STACK = 10, 15, 16, 19
_ARGUMENTS = (14, 13, 12, 7, 9, 8)
"""Places in `struct user_regs_struct`, as are those above."""
_INSTRUCTION_BYTES, _RED_ZONE = 2, 128
_ANY_CHILD = 0x40000000
_PATIENCE_SECONDS = 30
_Registers = ctypes.c_int64 * 27


class Tracee:
    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._saved = _Registers()

    def call(self, number: int, *arguments: int | bytes) -> int:
        """At most one argument is text."""
        registers = _Registers(*self._saved)
        registers[_RESULT] = number
        for place, argument in zip(_ARGUMENTS, arguments, strict=False):
            registers[place] = self._put(argument) if isinstance(argument, bytes) else argument
        syscalls.ptrace(_SET, self._pid, data=registers)
        for _ in ("entry", "exit"):
            syscalls.ptrace(_TO_CALL, self._pid)
            while self._next_stop() != signal.SIGTRAP | 0x80:
                syscalls.ptrace(_TO_CALL, self._pid)
        syscalls.ptrace(_GET, self._pid, data=registers)
        if (result := int(registers[_RESULT])) < 0:
            raise OSError(-result, os.strerror(-result))
        return result

    def _put(self, text: bytes) -> int:
        address = int(self._saved[_STACK]) - _RED_ZONE - len(text) - 1
        with open(f"/proc/{self._pid}/mem", "r+b", buffering=0) as memory:
            os.pwrite(memory.fileno(), text + b"\0", address)
        return address

    def _next_stop(self) -> int:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not (found := os.waitpid(self._pid, os.WNOHANG | _ANY_CHILD))[0]:
            if time.monotonic() > deadline:
                raise TimeoutError(0, "it does not stop")
            time.sleep(0.0002)
        if not os.WIFSTOPPED(found[1]):
            raise ProcessLookupError(0, "it has ended")
        return os.WSTOPSIG(found[1])

    @contextlib.contextmanager
    def interrupted(self) -> Iterator[None]:
        """It must have its signals blocked. Afterwards it makes its own call again."""
        syscalls.seize_and_interrupt(self._pid)
        self._next_stop()
        syscalls.ptrace(_OPTIONS, self._pid, data=ctypes.c_long(_MARK_CALLS))
        syscalls.ptrace(_GET, self._pid, data=self._saved)
        while self._saved[_CALL] < 0 or self._saved[_RESULT] >= 0:  # It has yet to wait.
            syscalls.ptrace(_CONTINUE, self._pid)
            time.sleep(0.001)
            syscalls.ptrace(_INTERRUPT, self._pid)
            self._next_stop()
            syscalls.ptrace(_GET, self._pid, data=self._saved)
        self._saved[_NEXT] -= _INSTRUCTION_BYTES
        self._saved[_RESULT], self._saved[_CALL] = self._saved[_CALL], -1
        try:
            yield
        finally:
            syscalls.ptrace(_SET, self._pid, data=self._saved)
            syscalls.ptrace(_DETACH, self._pid)


@contextlib.contextmanager
def traced(pid: int) -> Iterator[Tracee]:
    tracee = Tracee(pid)
    with tracee.interrupted():
        yield tracee

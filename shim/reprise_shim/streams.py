"""Init's five descriptors, and the shim's ends of them.

Output goes through pipes, since a file that the job shares with its shell cannot be dumped with
its place in it. A terminal is passed as it is, so that the job sees one. So is input, wherever
CRIU allows: a relay would swallow input that the job never reads.
"""

import contextlib
import itertools
import os
import stat
import termios
from collections.abc import Callable, Sequence

from reprise_core.linux.native import CONTROL_FD, STATUS_FD
from reprise_proto.v1.process_pb2 import Channel
from reprise_shim.recorded_output import is_appended_to, recorded_write
from reprise_shim.relay import OutputRelay, relay_input
from reprise_shim.signal_targets import find_init
from reprise_shim.transcripts import Transcript

_END_OF_INPUT = b"\x04\x04"  # The first may only end a line.


class Streams:
    def __init__(
        self,
        saved: Sequence[Channel] | None,
        transcripts: Sequence[Transcript],
        say: Callable[[str], None],
    ) -> None:
        """`saved` are a checkpoint's channels, or None for a job that is about to start."""
        self._say = say
        self._relays: list[OutputRelay] = []
        self._input: int | None = None
        self._terminal: int | None = None
        self._feeds_terminal = False
        self.for_job: dict[int, int] = {}
        self.for_job[CONTROL_FD], self.control = os.pipe()
        self.status, self.for_job[STATUS_FD] = os.pipe()
        if saved is None:
            self._furnish_new()
        else:
            self._furnish_like(saved[:CONTROL_FD])
        for relay, transcript in itertools.product(self._relays, transcripts):
            if relay.target == transcript.fd:
                relay.transcribe = transcript.add

    def named(self) -> dict[str, int]:
        """As the agent takes them for a restore."""
        named = {str(number): fd for number, fd in self.for_job.items()}
        return named if self._input is None else {**named, "input": self._input}

    def begin(self, input_ended: bool = False) -> None:
        """The job has its descriptors."""
        self._let_go()
        for relay in self._relays:
            relay.start()
        if self._terminal is not None:
            _make_transparent(self._terminal)
            if self._feeds_terminal:
                relay_input(os.dup(self._terminal), _END_OF_INPUT)
        if self._input is not None:
            if input_ended:
                os.close(self._input)
            else:
                relay_input(self._input)
            self._input = None

    @property
    def lost_output(self) -> bool:
        """The job was told that a write had succeeded, and it has not."""
        return any(relay.failed for relay in self._relays)

    def record_outputs(self) -> None:
        """Once init is there. Others may append to the same files."""
        relays = [relay for relay in self._relays if is_appended_to(relay.target)]
        if relays and (init := find_init(self.status)) and (write := recorded_write(init)):
            for relay in relays:
                relay.write = write

    def close(self) -> None:
        """Ends a job that is still there, and delivers the rest of its output."""
        self._let_go()
        for fd in (self.control, self.status, self._input):
            if fd is not None:
                os.close(fd)
        for relay in self._relays:
            relay.finish()

    def _let_go(self) -> None:
        for fd in set(self.for_job.values()):
            os.close(fd)
        self.for_job.clear()

    def _furnish_new(self) -> None:
        direct = _direct_input()
        self.for_job[0] = self._input_pipe() if direct is None else direct
        self.for_job[1] = os.dup(1) if os.isatty(1) else self._output_pipe(1)
        if os.isatty(2):
            self.for_job[2] = os.dup(2)
        else:  # One pipe for one file keeps the lines in order.
            self.for_job[2] = (
                self.for_job[1] if os.path.sameopenfile(1, 2) else self._output_pipe(2)
            )

    def _furnish_like(self, saved: Sequence[Channel]) -> None:
        for key in dict.fromkeys(channel.key for channel in saved if channel.key):
            numbers = [number for number, channel in enumerate(saved) if channel.key == key]
            if saved[numbers[0]].kind == Channel.KIND_PIPE:
                fd = self._output_pipe(numbers[0]) if numbers[0] else self._input_pipe()
            elif all(map(os.isatty, numbers)):
                fd = os.dup(numbers[0])
            else:
                fd = self._stand_in_terminal(numbers)
            self.for_job.update(dict.fromkeys(numbers, fd))

    def _input_pipe(self) -> int:
        reading, self._input = os.pipe()
        return reading

    def _output_pipe(self, target: int) -> int:
        reading, writing = os.pipe()
        self._relays.append(OutputRelay(reading, target, self._say))
        return writing

    def _stand_in_terminal(self, numbers: list[int]) -> int:
        """For a job that began at a terminal and continues without one."""
        self._terminal, jobs_side = os.openpty()
        self._feeds_terminal = 0 in numbers
        target = next((number for number in numbers if number), 2)
        self._relays.append(OutputRelay(self._terminal, target, self._say))
        _make_transparent(self._terminal)
        return jobs_side


def _direct_input() -> int | None:
    """Stdin in a form that CRIU can dump, or None if it has to be relayed."""
    status, path = os.fstat(0), os.readlink("/proc/self/fd/0")
    if os.isatty(0) or path.startswith("pipe:"):
        return os.dup(0)
    # Opened again, since CRIU cannot place a file that was opened in another mount namespace.
    with contextlib.suppress(OSError):
        plain = stat.S_ISREG(status.st_mode)
        if (plain or path == os.devnull) and os.path.samestat(status, os.stat(path)):
            again = os.open(path, os.O_RDONLY)
            os.lseek(again, os.lseek(0, 0, os.SEEK_CUR), os.SEEK_SET)
            return again
    return None


def _make_transparent(terminal: int) -> None:
    with contextlib.suppress(termios.error):  # The job may have ended already.
        modes = termios.tcgetattr(terminal)
        modes[1] &= ~termios.OPOST
        modes[3] &= ~termios.ECHO
        termios.tcsetattr(terminal, termios.TCSANOW, modes)

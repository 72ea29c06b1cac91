"""The signals that reach the shim, which stands where the job would have stood."""

import os
import signal

from reprise_core.linux.native import TO_GROUP

# A terminal sends these to a whole group of processes.
_FOR_GROUP = {
    *(signal.SIGINT, signal.SIGQUIT, signal.SIGHUP),
    *(signal.SIGTSTP, signal.SIGCONT, signal.SIGWINCH),
}
_FOR_MAIN = {
    *(signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGABRT),
    *(signal.SIGURG, signal.SIGXCPU, signal.SIGVTALRM, signal.SIGPROF, signal.SIGIO, signal.SIGPWR),
    *range(signal.SIGRTMIN + 1, signal.SIGRTMAX + 1),
}
INTERRUPTIONS = {signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGTERM, signal.SIGKILL}
"""A job that they end has not finished."""


class Signals:
    """Those that are caught wait in a pipe until they are taken."""

    def __init__(self) -> None:
        self.fd, writing = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(writing)
        self._before = {number: signal.getsignal(number) for number in _FOR_GROUP}

    def catch_own(self) -> None:
        """The job will get them later. Ctrl-C and Ctrl-Z still act on the shim."""
        _catch(_FOR_MAIN)

    def catch_all(self) -> None:
        _catch(_FOR_MAIN | _FOR_GROUP)

    def release_terminal(self) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def take(self) -> list[int]:
        try:
            return list(os.read(self.fd, 256))
        except BlockingIOError:
            return []


def order_for_init(number: int) -> bytes:
    return bytes([number | TO_GROUP if number in _FOR_GROUP else number])


def _catch(numbers: set[int] | set[signal.Signals]) -> None:
    for number in numbers:
        signal.signal(number, lambda *_: None)

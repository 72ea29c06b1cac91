"""A signal ends a drill by an exception, so that it cleans up, and never in the middle of that."""

import contextlib
import signal
from collections.abc import Iterator

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Interrupted(BaseException):
    def __init__(self, number: int) -> None:
        self.signal = signal.Signals(number)


def catch() -> None:
    """From now on. One that is ignored, as under `nohup`, stays so."""
    for number in _SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _interrupt)


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Until the block has ended."""
    caught: list[int] = []
    catching = [number for number in _SIGNALS if signal.getsignal(number) is _interrupt]
    for number in catching:
        signal.signal(number, lambda number, _: caught.append(number))
    try:
        yield
    finally:
        for number in catching:
            signal.signal(number, _interrupt)
    if caught:
        _interrupt(caught[0], None)


def _interrupt(number: int, _: object) -> None:
    for each in _SIGNALS:
        signal.signal(each, lambda *_: None)
    raise Interrupted(number)

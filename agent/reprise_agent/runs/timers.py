"""Work that is due at certain times, with nothing running in between.

Each runs in a thread of its own, so that a store or a driver that hangs delays no other.
"""

import math
import threading
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

import structlog

_LONGEST_SLEEP = 3600.0
_AFTER_A_BUG_SECONDS = 5.0


class Timer(NamedTuple):
    name: str
    work: Callable[[], float | None]
    """Returns the least seconds until it may run again."""
    due: float = -math.inf


class Timers:
    def __init__(self) -> None:
        self._woken = threading.Event()
        self._not_before: dict[str, float] = {}

    def wake(self) -> None:
        self._woken.set()

    def hasten(self, name: str) -> None:
        """Cancels the pause that the timer asked for."""
        if self._not_before.get(name) != math.inf:
            self._not_before.pop(name, None)
            self.wake()

    def attend(self, timers: Iterable[Timer]) -> None:
        """Starts those that are due, then sleeps until one is, one ends, or somebody wakes it.

        If `timers` raises, those before are attended to all the same.
        """
        # Copied first: a timer that ends meanwhile may have made its own `due` stale.
        now, not_before = time.monotonic(), dict(self._not_before)
        soonest = now + _LONGEST_SLEEP
        try:
            for timer in timers:
                due = max(timer.due, not_before.get(timer.name, -math.inf))
                if due <= now:
                    self._start(timer)
                else:
                    soonest = min(soonest, due)
        except Exception:
            structlog.get_logger().exception("not planned")
            soonest = min(soonest, now + _AFTER_A_BUG_SECONDS)
        self._woken.wait(soonest - now)
        self._woken.clear()

    def _start(self, timer: Timer) -> None:
        self._not_before[timer.name] = math.inf
        try:
            threading.Thread(target=self._do, args=(timer,), daemon=True).start()
        except RuntimeError:  # The node is out of threads.
            del self._not_before[timer.name]
            raise

    def _do(self, timer: Timer) -> None:
        try:
            pause = timer.work() or 0.0
        except Exception:
            structlog.get_logger().exception("timer failed", timer=timer.name)
            pause = _AFTER_A_BUG_SECONDS
        self._not_before[timer.name] = time.monotonic() + pause
        self.wake()

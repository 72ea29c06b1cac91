"""Following the scheduler and the clock while a job runs."""

import math
import threading
import time
from dataclasses import dataclass

from reprise_proto.client import Unreachable
from reprise_proto.errors import RepriseError
from reprise_shim.reporter import Reporter
from reprise_shim.scheduler import Scheduler
from reprise_shim.stop_strategy import StopStrategy

_AGENT_RETRY_SECONDS = 1
_STOP_RETRY_SECONDS = 60
_LOOKS_PER_SLICE = 10
_LONGEST_LOOK = 300.0
"""The whole queue costs the controller far more than one job does."""


@dataclass(frozen=True)
class Terms:
    """In seconds from now."""

    allowed: float | None
    """The job must leave then."""

    slice: float | None
    """From then on, it leaves if another job is waiting."""


class DeadlineWatch:
    def __init__(
        self, scheduler: Scheduler, strategy: StopStrategy, over: threading.Event, say: Reporter
    ) -> None:
        self._scheduler = scheduler
        self._strategy = strategy
        self._over = over
        self._say = say
        self._news = threading.Event()
        self._complaints: set[str] = set()
        self.has_deadline = False

    def start(self, terms: Terms) -> None:
        threading.Thread(target=self._follow_deadline, daemon=True).start()
        if terms.allowed is not None:
            threading.Thread(target=self._end_at, args=[terms.allowed], daemon=True).start()
        if terms.slice is not None:
            threading.Thread(target=self._give_way, args=[terms.slice], daemon=True).start()

    def look_now(self) -> None:
        self._news.set()

    def _follow_deadline(self) -> None:
        ends, next_poll = None, -math.inf
        while not self._over.is_set():
            if self._news.is_set() or time.monotonic() >= next_poll:
                self._news.clear()
                try:
                    left = self._scheduler.seconds_left()
                    ends = None if left is None else time.monotonic() + left
                except RepriseError as error:
                    self._complain("cannot learn the job's deadline", error)
                self.has_deadline = ends is not None
                next_poll = time.monotonic() + self._scheduler.poll_seconds
            pause = next_poll - time.monotonic()
            try:
                self._strategy.set_deadline(
                    None if ends is None else max(0, ends - time.monotonic())
                )
            except Unreachable:
                pause = _AGENT_RETRY_SECONDS
            except RepriseError as error:
                self._complain("cannot report the job's deadline", error)
            except ValueError:  # The channel has closed.
                return
            self._news.wait(pause)

    def _end_at(self, seconds: float) -> None:
        while not self._over.wait(seconds):
            self._strategy.stop("total-time")
            seconds = _STOP_RETRY_SECONDS

    def _give_way(self, length: float) -> None:
        pause = length
        while not self._over.wait(pause):
            pause = max(self._scheduler.poll_seconds, min(length / _LOOKS_PER_SLICE, _LONGEST_LOOK))
            try:
                if self._scheduler.contended():
                    self._say("its slice is over, and another job is waiting.")
                    self._strategy.stop("slice")
            except RepriseError as error:
                self._complain("cannot learn whether another job is waiting", error)

    def _complain(self, trouble: str, error: RepriseError) -> None:
        if trouble not in self._complaints and not self._over.is_set():
            self._complaints.add(trouble)
            self._say(f"{trouble}: {error}")

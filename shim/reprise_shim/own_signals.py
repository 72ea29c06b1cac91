"""The signals that a job would have had without Reprise. It gets them if it cannot be saved."""

import math
import signal
import threading
import time
from collections.abc import Callable

from reprise_core.linux.processes import Process, children
from reprise_shim import signal_targets
from reprise_shim.scheduler import AskedSignal, Scheduler
from reprise_shim.stop_strategy import CheckpointStop

_TICK_SECONDS = 0.1


def terminate(init: int, scheduler: Scheduler, over: threading.Event) -> None:
    """A script that would die of SIGTERM waits for its steps, since the job ends with it."""
    steps, main = scheduler.steps_within(init), children(init)[:1]
    waits = (
        steps and steps != main and not signal_targets.main_process_handles(init, signal.SIGTERM)
    )
    signal_targets.send(main if waits else [], signal.SIGSTOP)
    ending = [step for pid in steps if (step := Process.find(pid))]
    signal_targets.send(steps, signal.SIGTERM)
    while waits and any(step.alive() for step in ending) and not over.wait(_TICK_SECONDS):
        pass
    signal_targets.send([pid for pid in main if pid not in steps], signal.SIGTERM)
    signal_targets.send(main if waits else [], signal.SIGCONT)


class WarningStop:
    """A checkpoint before the deadline, or else the warning that the job asked for."""

    def __init__(
        self,
        checkpoint: CheckpointStop,
        asked: AskedSignal,
        scheduler: Scheduler,
        find_init: Callable[[], int | None],
        over: threading.Event,
        stop_failed: threading.Event,
    ) -> None:
        self._checkpoint = checkpoint
        self._asked = asked
        self._scheduler = scheduler
        self._find_init = find_init
        self._over = over
        self._stop_failed = stop_failed
        self._due = math.inf
        self.stop = checkpoint.stop
        self.warned = False
        threading.Thread(target=self._warn_if_unsaved, daemon=True).start()

    def set_deadline(self, seconds_left: float | None) -> None:
        left = math.inf if seconds_left is None else seconds_left
        self._due = time.monotonic() + left - self._asked.seconds_before_end
        self._checkpoint.set_deadline(seconds_left)

    def _warn_if_unsaved(self) -> None:
        if not self._await(lambda: time.monotonic() >= self._due):
            return
        failed = False
        # An obstacle may be a false alarm, and the agent's own try may be long in coming.
        if not self._stop_failed.is_set() and self._checkpoint.meets_obstacle():
            failed = not self._checkpoint.stop("deadline")
        if self._await(lambda: failed or self._stop_failed.is_set()) and (
            init := self._find_init()
        ):
            steps, self.warned = self._scheduler.steps_within(init), True
            signal_targets.send(
                steps if self._asked.to_steps else children(init)[:1], self._asked.number
            )

    def _await(self, condition: Callable[[], bool]) -> bool:
        while not condition() and not self._over.wait(_TICK_SECONDS):
            pass
        return not self._over.is_set()

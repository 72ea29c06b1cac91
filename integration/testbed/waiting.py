"""Waiting for a condition instead of for a length of time."""

import os
import time
from collections.abc import Callable
from typing import TypeVar

SLOWDOWN = int(os.environ.get("TESTBED_SLOWDOWN", "1"))
"""Every time-out is this many times as long, for a machine that is emulated."""

T = TypeVar("T")


def wait_until(
    condition: Callable[[], T | None],
    timeout: float = 60,
    what: str = "a condition",
    longest_pause: float = 0.5,
) -> T:
    """Return the first true value of `condition`, or raise TimeoutError."""
    deadline = time.monotonic() + SLOWDOWN * timeout
    pause = 0.02
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {SLOWDOWN * timeout:g} s for {what}")
        time.sleep(pause)
        # Many conditions start a process, and would starve what they wait for.
        pause = min(pause * 1.5, longest_pause)
    return value

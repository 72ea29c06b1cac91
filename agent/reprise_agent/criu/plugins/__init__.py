"""Reprise's plugins for CRIU, which loads every library in this folder."""

import ctypes
from pathlib import Path

FOLDER = Path(__file__).parent
LOAD = f"--libdir={FOLDER}"

LONGEST_REPEATED_WAIT = 10.0


def wait_arguments(since_last_checkpoint: float) -> list[str]:
    return [LOAD, f"--external=waits[{_longest_ms(since_last_checkpoint)}]"]


def repeat_waits(since_last_checkpoint: float, pid: int) -> None:
    """The plugin's work, for a process that the calling thread has frozen."""
    longest = ctypes.c_long(_longest_ms(since_last_checkpoint))
    ctypes.CDLL(str(FOLDER / "waits.so")).repeat_waits(pid, longest)


def _longest_ms(since_last_checkpoint: float) -> int:
    """For waits.c. A wait longer than the time between checkpoints must not begin again."""
    return int(1000 * max(0, min(LONGEST_REPEATED_WAIT, since_last_checkpoint)))

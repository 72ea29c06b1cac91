"""Reprise's plugins for CRIU, which loads every library in this folder."""

from pathlib import Path

FOLDER = Path(__file__).parent
LOAD = f"--libdir={FOLDER}"

LONGEST_REPEATED_WAIT = 10.0


def wait_arguments(since_last_checkpoint: float) -> list[str]:
    """For waits.c. A wait longer than the time between checkpoints must not begin again."""
    seconds = max(0, min(LONGEST_REPEATED_WAIT, since_last_checkpoint))
    return [LOAD, f"--external=waits[{int(1000 * seconds)}]"]

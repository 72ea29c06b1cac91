"""Reprise's plugins for CRIU, which loads every library in this folder."""

import ctypes
from pathlib import Path

FOLDER = Path(__file__).parent
LOAD = f"--libdir={FOLDER}"


def repeat_waits(pid: int) -> None:
    """The work of waits.c, for a process that the calling thread has frozen."""
    ctypes.CDLL(str(FOLDER / "waits.so")).repeat_waits(pid)

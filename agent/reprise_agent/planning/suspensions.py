"""Noticing that a scheduler suspends a job in mid-checkpoint, whose times then tell nothing."""

import contextlib
import threading
from collections.abc import Iterator

from reprise_agent.linux import cgroups

_LOOK_SECONDS = 1.0


@contextlib.contextmanager
def watched_for_suspension(pid: int) -> Iterator[threading.Event]:
    seen, over = threading.Event(), threading.Event()

    def watch() -> None:
        while not (seen.is_set() or over.wait(_LOOK_SECONDS)):
            if cgroups.is_frozen(pid):
                seen.set()

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield seen
    finally:
        over.set()

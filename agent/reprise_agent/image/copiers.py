"""Reading one pipe in several threads.

Splicing to another pipe only passes references to pages on. So one thread keeps the order, and the
others do the copying, each from a pipe of its own.
"""

import contextlib
import fcntl
import os
import queue
from functools import partial

from reprise_agent.store.background import Background

PIPE_SIZE = 1 << 20
_MOST = 4
"""A buffer is that many pipes full."""


class _Copier:
    def __init__(self) -> None:
        self.reading, self.writing = os.pipe()
        with contextlib.suppress(PermissionError):  # Past the user's allowance it is only slower.
            fcntl.fcntl(self.writing, fcntl.F_SETPIPE_SZ, PIPE_SIZE)
        self.places: queue.SimpleQueue[memoryview | None] = queue.SimpleQueue()


class Copiers:
    """For one thread."""

    def __init__(self) -> None:
        self._all: list[_Copier] = []
        self._idle: queue.SimpleQueue[_Copier] = queue.SimpleQueue()
        self._most = min(_MOST, len(os.sched_getaffinity(0)))
        self._error: OSError | None = None

    def read(self, pipe: int, into: memoryview) -> int:
        """As `os.readv`, but the bytes are there only after `settle`."""
        if self._idle.empty() and len(self._all) < self._most:
            self._all.append(copier := _Copier())
            Background(partial(self._copy, copier), "copier")
        else:
            copier = self._idle.get()
        count = 0
        try:
            count = os.splice(pipe, copier.writing, len(into), flags=os.SPLICE_F_NONBLOCK)
        finally:
            copier.places.put(into[:count]) if count else self._idle.put(copier)
        return count

    def settle(self) -> None:
        """They wait for nothing: each has its bytes already."""
        for copier in [self._idle.get() for _ in self._all]:
            self._idle.put(copier)
        if self._error:
            raise self._error

    def close(self) -> None:
        for copier in [self._idle.get() for _ in self._all]:
            copier.places.put(None)
            os.close(copier.reading)
            os.close(copier.writing)

    def _copy(self, copier: _Copier) -> None:
        while into := copier.places.get():
            try:
                while into:
                    into = into[os.readv(copier.reading, [into]) :]
            except OSError as error:
                self._error = error
            self._idle.put(copier)

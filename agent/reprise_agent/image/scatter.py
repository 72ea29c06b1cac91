"""Reading a checkpoint's chunks in any order, in many threads, each of which does all the work."""

import contextlib
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Set
from typing import Generic, TypeVar

from reprise_agent.image.chunks import Chunk
from reprise_agent.image.reader import Reader, runs_of
from reprise_agent.store.background import Background

Place = TypeVar("Place")

_REPORT_SECONDS = 0.25


def scatter(
    reader: Reader,
    pieces: Iterable[tuple[Chunk, Place]],
    put: Callable[[Place, memoryview], None],
    cpus: Set[int],
    count: int,
    report: Callable[[int], object],
) -> int:
    """In `count` threads on those CPUs, whose memory the pages then come from. Returns the bytes.

    `put` is given only authentic bytes, and is never called once this has returned.
    """
    work = _Work(reader, pieces, put, cpus)
    threads = [Background(work.run, "fill") for _ in range(count)]
    try:
        for thread in threads:
            while not thread.wait(_REPORT_SECONDS):
                report(work.done)
    finally:
        work.is_over = True
        for thread in threads:  # Each of its waits has a time-out.
            thread.wait(threading.TIMEOUT_MAX)
    for thread in threads:
        thread.result()
    return work.done


class _Work(Generic[Place]):
    def __init__(
        self,
        reader: Reader,
        pieces: Iterable[tuple[Chunk, Place]],
        put: Callable[[Place, memoryview], None],
        cpus: Set[int],
    ) -> None:
        self.done = 0
        self.is_over = False
        self._reader, self._put, self._cpus = reader, put, cpus
        self._places: deque[Place] = deque()
        self._runs = runs_of(self._chunks(pieces), kept=False)
        self._taking = threading.Lock()

    def run(self) -> None:
        with contextlib.suppress(OSError):  # The agent's own cpuset may have none of them.
            os.sched_setaffinity(0, self._cpus)
        fetch = self._reader.fetcher()
        try:
            while not self.is_over:
                with self._taking:
                    if not (run := next(self._runs, None)):
                        return
                    places = [self._places.popleft() for _ in run]
                    self.done += sum(chunk.length for chunk in run)
                for place, view in zip(places, fetch(run), strict=True):
                    self._put(place, view)
        except BaseException:
            self.is_over = True
            raise

    def _chunks(self, pieces: Iterable[tuple[Chunk, Place]]) -> Iterator[Chunk]:
        for chunk, place in pieces:
            self._places.append(place)
            yield chunk

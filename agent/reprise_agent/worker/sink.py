"""A checkpoint's writer, as CRIU and the GPU steps see it."""

import math
import time
from collections.abc import Iterable, Iterator

from reprise_agent.image.writer import Writer
from reprise_agent.worker.task import Task


class WriterSink:
    def __init__(self, task: Task, writer: Writer) -> None:
        self._task = task
        self._writer = writer
        self._first_from_gpu = math.inf
        self.add_stream = writer.add_stream
        self.drain = writer.drain
        self.abandon = writer.close_pipes

    def store_ahead(self, fd: int, offset: int, size: int) -> None:
        self._first_from_gpu = min(self._first_from_gpu, time.monotonic())
        self._writer.store_ahead(fd, offset, size)

    def add_pieces(self, name: str, size: int, pieces: Iterable[memoryview]) -> None:
        def reported() -> Iterator[memoryview]:
            for piece in pieces:
                self.progress()
                yield piece

        self._first_from_gpu = min(self._first_from_gpu, time.monotonic())
        self._writer.add_pieces(name, size, reported())

    def note_overlap(self) -> None:
        """Once the job is off its GPUs. The planner would take the store for faster than it is."""
        left = max(0.0, time.monotonic() - self._first_from_gpu)
        for phase in reversed(self._task.outcome.phases):
            phase.overlapped_seconds = min(left, phase.seconds)
            left -= phase.overlapped_seconds

    def progress(self) -> int:
        if self._writer.error:
            raise self._writer.error
        return self._task.moved(self._writer.bytes_done) + self._writer.bytes_read

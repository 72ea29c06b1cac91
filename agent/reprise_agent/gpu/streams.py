"""What the GPU steps ask of a checkpoint's image."""

from collections.abc import Iterable, Iterator
from typing import Protocol


class Sink(Protocol):
    """Any number of threads may call it."""

    def add_pieces(self, name: str, size: int, pieces: Iterable[memoryview]) -> None: ...
    def store_ahead(self, fd: int, offset: int, size: int) -> None:
        """Bytes of a file that some stream is likely to bring later."""


class Source(Protocol):
    def read(self, name: str) -> Iterator[memoryview]: ...
    def fill_staged(self, pid: int, *, frozen: bool) -> None:
        """Puts in whatever was left out of that process's staged memory. It has the job's pid."""

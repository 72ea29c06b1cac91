"""Where a stream is cut into chunks.

Memory moves by whole pages, so a chunk ends after a page whose fingerprint says so, and the same
pages are cut alike wherever they turn up. A rolling hash would read every byte. A fingerprint
reads three words, of all a buffer's pages at once, and is keyed so that sizes betray no content.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from blake3 import blake3

from reprise_agent.image.chunks import LARGEST_CHUNK

PAGE = 4096
ZEROS = bytes(LARGEST_CHUNK)

_FEWEST, _MOST = 16, LARGEST_CHUNK // PAGE
_WORDS = (37, 210, 419)
# One page in 32, for chunks of 192 KiB on average. Smaller ones would share a little more, but
# their index would outgrow a thousandth of the image in memory.
_ENDS_A_CHUNK = re.compile(rb"[\xf8-\xff]")
# Shorter runs are left in their chunks, which they would otherwise shred.
_SHORTEST_ZEROS = 4
_RUN = re.compile(rb"\x00{%d,}" % _SHORTEST_ZEROS)


class Cut(NamedTuple):
    start: int
    length: int
    zeros: bool = False


class Cutter:
    def __init__(self, key: bytes) -> None:
        noise = blake3(key, derive_key_context="reprise 1 cutting").digest(8 * 255)
        self._tables = [b"\0" + noise[n::8] for n in range(8)]

    def cut(self, data: memoryview, *, ends: bool) -> list[Cut]:
        """Unless the stream `ends` here, the last chunk is left out: it may go on."""
        prints = self._fingerprints(data)
        cuts: list[Cut] = []
        page = 0
        for first, last in _zero_runs(data, prints):
            cuts += _data_cuts(prints, page, first * PAGE)
            for at in range(first, last, _MOST):
                cuts.append(Cut(at * PAGE, min(_MOST, last - at) * PAGE, zeros=True))
            page = last
        rest = list(_data_cuts(prints, page, len(data)))
        return cuts + (rest if ends else rest[:-1])

    def _fingerprints(self, data: memoryview) -> bytes:
        """A byte for each whole page, which is 0 for a page of zeros."""
        pages = len(data) // PAGE
        words = data[: pages * PAGE].cast("Q")
        folded = prints = 0
        for word in _WORDS:
            folded ^= int.from_bytes(words[word :: PAGE // 8].tobytes())
        sample = folded.to_bytes(8 * pages)
        for column, table in enumerate(self._tables):
            prints ^= int.from_bytes(sample[column::8].translate(table))
        return prints.to_bytes(pages)


def _data_cuts(prints: bytes, page: int, end: int) -> Iterator[Cut]:
    while (start := page * PAGE) < end:
        found = _ENDS_A_CHUNK.search(prints, page + _FEWEST - 1, page + _MOST)
        page = found.end() if found else page + _MOST
        yield Cut(start, min(page * PAGE, end) - start)


def _zero_runs(data: memoryview, prints: bytes) -> Iterator[tuple[int, int]]:
    for likely in _RUN.finditer(prints):
        first, last = likely.span()
        span = data[first * PAGE : last * PAGE]
        if all(ZEROS.startswith(span[at:][: len(ZEROS)]) for at in range(0, len(span), len(ZEROS))):
            yield first, last
        else:
            pages = (data[n * PAGE : (n + 1) * PAGE] for n in range(first, last))
            for run in _RUN.finditer(bytes(not ZEROS.startswith(page) for page in pages)):
                yield first + run.start(), first + run.end()

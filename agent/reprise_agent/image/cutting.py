"""Where a stream is cut into chunks.

Memory moves by whole pages, so a chunk ends after a page whose fingerprint says so, and the same
pages are cut alike wherever they turn up. A rolling hash would read every byte. A fingerprint
reads three words, and is keyed so that sizes betray no content.
"""

import ctypes
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from blake3 import blake3

from reprise_agent.image.chunks import LARGEST_CHUNK
from reprise_agent.store.protocol import address_of

PAGE = 4096
ZEROS = bytes(LARGEST_CHUNK)

_FEWEST, _MOST = 16, LARGEST_CHUNK // PAGE
_NATIVE = ctypes.CDLL(str(Path(__file__).with_name("fingerprints.so")))
_NATIVE.fingerprint.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p, ctypes.c_char_p)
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
        self._tables = b"".join(b"\0" + noise[n::8] for n in range(8))

    def cut(self, data: memoryview, *, ends: bool) -> list[Cut]:
        """Unless the stream `ends` here, the last chunk is left out: it may go on."""
        prints = self._fingerprints(data)
        cuts: list[Cut] = []
        page = 0
        for first, last in (run.span() for run in _RUN.finditer(prints)):
            cuts += _data_cuts(prints, page, first * PAGE)
            for at in range(first, last, _MOST):
                cuts.append(Cut(at * PAGE, min(_MOST, last - at) * PAGE, zeros=True))
            page = last
        rest = list(_data_cuts(prints, page, len(data)))
        return cuts + (rest if ends else rest[:-1])

    def _fingerprints(self, data: memoryview) -> bytes:
        prints = ctypes.create_string_buffer(pages := len(data) // PAGE)
        if pages:
            _NATIVE.fingerprint(address_of(data), pages, self._tables, prints)
        return prints.raw


def _data_cuts(prints: bytes, page: int, end: int) -> Iterator[Cut]:
    while (start := page * PAGE) < end:
        found = _ENDS_A_CHUNK.search(prints, page + _FEWEST - 1, page + _MOST)
        page = found.end() if found else page + _MOST
        yield Cut(start, min(page * PAGE, end) - start)

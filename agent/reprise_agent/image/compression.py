"""The codecs: zstd, and for tensors zstd over the four planes of their words."""

import ctypes
import struct
from pathlib import Path

import zstandard

from reprise_agent.image.chunks import LARGEST_CHUNK, Codec
from reprise_agent.store.protocol import address_of

_PLANES = ctypes.CDLL(str(Path(__file__).with_name("planes.so")))
_PLANES.split.argtypes = _PLANES.join.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)
_FRAME_LENGTHS = struct.Struct("<4I")
_SAMPLES = 128

# Exponents repeat by chance only. Hardly looking for matches is both faster and smaller.
_ENTROPY_ONLY = zstandard.ZstdCompressionParameters.from_level(1, min_match=7, hash_log=6)


class Compressor:
    """For one thread."""

    def __init__(self) -> None:
        self._general = zstandard.ZstdCompressor(level=1)
        self._entropy = zstandard.ZstdCompressor(compression_params=_ENTROPY_ONLY)
        self._planes = memoryview(bytearray(LARGEST_CHUNK))

    def compress(self, data: memoryview) -> tuple[Codec, memoryview]:
        if len(data) % 4 or not _looks_like_floats(data):
            return Codec.ZSTD, memoryview(self._general.compress(data))
        count = len(data) // 4
        _PLANES.split(address_of(data), address_of(self._planes), count)
        frames = [self._entropy.compress(self._planes[n * count :][:count]) for n in range(4)]
        return Codec.PLANES, memoryview(b"".join([_FRAME_LENGTHS.pack(*map(len, frames)), *frames]))


class Decompressor:
    """For one thread, and only for bytes that are known to be authentic."""

    def __init__(self) -> None:
        self._zstd = zstandard.ZstdDecompressor()
        self._planes = memoryview(b"")

    def decompress(self, codec: int, data: memoryview, into: memoryview) -> None:
        if codec == Codec.ZSTD:
            self._fill(data, into)
            return
        if len(self._planes) < len(into):
            self._planes = memoryview(bytearray(len(into)))
        self._fill(data[_FRAME_LENGTHS.size :], self._planes[: len(into)])
        _PLANES.join(address_of(self._planes), address_of(into), len(into) // 4)

    def _fill(self, frames: memoryview, into: memoryview) -> None:
        reader = self._zstd.stream_reader(frames, read_across_frames=True)
        while into:
            if not (count := reader.readinto(into)):
                raise ValueError("the frames do not add up to the chunk")
            into = into[count:]


def _looks_like_floats(data: memoryview) -> bool:
    """Their top byte takes few values and the next takes many. In text and pointers, neither."""
    step = 4 * (len(data) // (4 * _SAMPLES) | 1)
    top, below = len(set(data[3::step])), len(set(data[2::step]))
    return below > max(2 * top, _SAMPLES // 2)

"""Vast mappings, as sanitizers and some runtimes reserve. CRIU counts their pages in an `int`."""

from reprise_proto.v1.criu_pb2 import Memory

_LONGEST = 4 << 40
_ANONYMOUS = 1 << 9


def split_vast(memory: Memory) -> None:
    if all(area.end - area.start <= _LONGEST for area in memory.areas):
        return
    pieces = []
    for area in memory.areas:
        for start in range(area.start, area.end, _LONGEST):
            (piece := Memory.Area()).CopyFrom(area)
            piece.start, piece.end = start, min(area.end, start + _LONGEST)
            piece.offset += 0 if area.status & _ANONYMOUS else start - area.start
            pieces.append(piece)
    del memory.areas[:]
    memory.areas.extend(pieces)

"""Which of an earlier checkpoint's chunks the next one may refer to."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator

from reprise_agent.image.chunks import Chunk, chunks_of
from reprise_agent.image.folder import JobFolder
from reprise_agent.image.manifest import DAMAGED, PACKS, load_manifest, load_part
from reprise_proto.errors import Cause, RepriseError
from reprise_proto.v1.image_pb2 import Part

_MOSTLY_DEAD = 1 / 3
_ALL_BUT_DEAD = 1 / 16


def newest_intact(folder: JobFolder, sequences: Collection[int], index: int) -> Part | None:
    """A checkpoint with one bad pack may have more, so nothing of it is trusted."""
    present = set(folder.list(PACKS)) if sequences else set()
    for sequence in sequences:
        try:
            part = load_part(folder, load_manifest(folder, sequence).parts[index])
        except RepriseError as error:
            if error.cause is not Cause.DATA_LOSS:
                raise
            continue
        if all(p.name in present and p.name + DAMAGED not in present for p in part.packs):
            return part
    return None


def shareable(part: Part, *, encrypted: bool, hurried: bool) -> Iterator[Chunk]:
    """A mostly dead pack is left out, so that it expires. In a hurry more bytes count.

    Even then not all: a job that is only ever stopped would keep each pack for its last byte.
    """
    live: Counter[int] = Counter()
    for chunk in _chunks(part):
        live[chunk.pack] += chunk.stored_length
    least = _ALL_BUT_DEAD if hurried else _MOSTLY_DEAD
    worthwhile = [live[n] >= least * p.size for n, p in enumerate(part.packs)]
    for chunk in _chunks(part):
        if chunk.is_zeros or (worthwhile[chunk.pack] and chunk.cipher >= encrypted):
            yield chunk


def _chunks(part: Part) -> Iterable[Chunk]:
    return (chunk for stream in part.streams for chunk in chunks_of(stream.index))

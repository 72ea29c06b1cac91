"""The manifest: its place, and the names of the packs it lists."""

import re

from reprise_agent.image.folder import JobFolder
from reprise_agent.store.protocol import Missing, delete_all
from reprise_proto.errors import Cause, RepriseError
from reprise_proto.v1.image_pb2 import Manifest, Part
from reprise_proto.v1.record_pb2 import CheckpointSummary

MANIFESTS = "checkpoints/"
PACKS = "packs/"

DAMAGED = ".damaged"
"""A pack's name and this is an empty file, left by a reader that found the pack damaged."""

_LARGEST = 1 << 30  # The index of a 4 TB image.


def manifest_path(sequence: int) -> str:
    return f"{MANIFESTS}{sequence:08}.manifest"


def sequence_of(name: str) -> int | None:
    """The attempt that wrote a manifest or a pack, finished or not."""
    match = re.match(r"([0-9]{8,18})[.-]", name)
    return int(match[1]) if match else None


def load_manifest(folder: JobFolder, sequence: int) -> Manifest:
    try:
        return folder.get(manifest_path(sequence), Manifest, _LARGEST)
    except Missing:
        raise folder.damaged(manifest_path(sequence), "it is missing") from None


def load_part(folder: JobFolder, listed: Part) -> Part:
    """Whole, from what the manifest says of it."""
    if not listed.detail:
        return listed
    try:
        return folder.get(PACKS + listed.detail, Part, _LARGEST)
    except Missing:
        raise folder.damaged(PACKS + listed.detail, "it is missing") from None


def store_part(folder: JobFolder, sequence: int, index: int, part: Part) -> Part:
    """Returns what the manifest is to say of it, so that no node reads another's index."""
    listed = Part(names=part.names, packs=part.packs, detail=f"{sequence:08}-part-{index}")
    listed.detailed_bytes = sum(stream.size for stream in part.streams)
    listed.packs.add(name=listed.detail, size=part.ByteSize())
    folder.put(PACKS + listed.detail, part, part.format or 1)
    return listed


def store_manifest(folder: JobFolder, manifest: Manifest) -> None:
    if manifest.ByteSize() > _LARGEST - 1024:
        raise RepriseError(
            f'the image of "{folder.name}" is too large: its index could not be read back.',
            "Images can hold about 4 TB.",
            Cause.RESOURCE_EXHAUSTED,
        )
    folder.put(manifest_path(manifest.sequence), manifest, manifest.parts[0].format or 1)


def delete_attempt(folder: JobFolder, sequence: int) -> None:
    """Delete what was written for a checkpoint that can no longer be committed."""
    for place in (MANIFESTS, PACKS):
        names = [name for name in folder.list(place) if sequence_of(name) == sequence]
        delete_all(folder.store, folder.key(place), names)


def summarize(manifest: Manifest) -> CheckpointSummary:
    return CheckpointSummary(
        sequence=manifest.sequence,
        created=manifest.created,
        logical_bytes=sum(
            part.detailed_bytes + sum(stream.size for stream in part.streams)
            for part in manifest.parts
        ),
        stored_bytes=sum(pack.size for part in manifest.parts for pack in part.packs),
        written_bytes=sum(
            pack.size
            for part in manifest.parts
            for pack in part.packs
            if sequence_of(pack.name) == manifest.sequence
        ),
        node=manifest.parts[0].fingerprint.host,
        reason=manifest.reason,
        phases=manifest.parts[0].phases,
        predicted_seconds=manifest.parts[0].predicted_seconds,
    )

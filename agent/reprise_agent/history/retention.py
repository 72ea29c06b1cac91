"""Which checkpoints and files a job keeps."""

from collections.abc import Collection, Iterable

from reprise_agent.image.manifest import sequence_of
from reprise_proto.v1.record_pb2 import CheckpointSummary, JobRecord

KEPT_CHECKPOINTS = 2
"""The newest, and one to fall back to."""


def retained(checkpoints: Iterable[CheckpointSummary]) -> list[CheckpointSummary]:
    """Newest first."""
    by_sequence = {checkpoint.sequence: checkpoint for checkpoint in checkpoints}
    return [by_sequence[key] for key in sorted(by_sequence, reverse=True)[:KEPT_CHECKPOINTS]]


def garbage(names: Iterable[str], record: JobRecord, needed: Collection[str]) -> list[str]:
    """The manifests or packs that neither this record nor any later one can refer to."""
    return [
        name
        for name in names
        if (sequence := sequence_of(name))
        and sequence <= record.last_sequence
        and sequence != record.attempt.sequence
        and name not in needed
    ]

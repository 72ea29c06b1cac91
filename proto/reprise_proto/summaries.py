"""Jobs and checkpoints in words, and as JSON. The keys are released: add, never rename."""

import datetime
import os
import re
import shlex
from collections.abc import Iterable

from reprise_proto.units import format_duration, format_size
from reprise_proto.v1.record_pb2 import CheckpointSummary, JobDescription

_SCRIPT_COPY = re.compile(rb"/tmp/reprise-\d+/slurm-\w+/script/([^/]+)")
_MOST_NAMED = 10
_UNFROZEN_PHASES = ("flush", "commit")


def script_of(job: JobDescription) -> str | None:
    """Under `reprise sbatch`, the name of the script. The command only has the path of its copy."""
    found = next(filter(None, map(_SCRIPT_COPY.fullmatch, job.command)), None)
    return os.fsdecode(found[1]) if found else None


def as_typed(job: JobDescription) -> str:
    """The command, or the script with its arguments."""
    words = list(job.command)
    for place, word in enumerate(words):
        if found := _SCRIPT_COPY.fullmatch(word):
            return shlex.join(map(os.fsdecode, [found[1], *words[place + 1 :]]))
    return shlex.join(map(os.fsdecode, words))


def script_folder_of(job: JobDescription) -> str | None:
    """The name of the folder that holds that copy."""
    found = next(filter(None, map(_SCRIPT_COPY.fullmatch, job.command)), None)
    return os.fsdecode(found[0].split(b"/")[3]) if found else None


def in_a_line(names: Iterable[str]) -> str:
    ordered = sorted(names)
    rest = len(ordered[_MOST_NAMED:])
    return ", ".join(ordered[:_MOST_NAMED]) + (f" and {rest} more" if rest else "")


def whereabouts(job: JobDescription, node: str) -> str:
    return f"{node}, as job {job.scheduling.job_id}" if job.scheduling.job_id else node


def in_words(checkpoint: CheckpointSummary) -> str:
    size, took = format_size(checkpoint.logical_bytes), format_duration(seconds(checkpoint))
    return f"checkpoint {checkpoint.sequence}, {size} in {took}"


def as_json(checkpoint: CheckpointSummary) -> dict[str, object]:
    return {
        "sequence": checkpoint.sequence,
        "created": timestamp(checkpoint.created),
        "node": checkpoint.node,
        "reason": checkpoint.reason,
        "logical_bytes": checkpoint.logical_bytes,
        "stored_bytes": checkpoint.stored_bytes,
        "written_bytes": checkpoint.written_bytes,
        "seconds": seconds(checkpoint),
        "predicted_seconds": round(checkpoint.predicted_seconds, 3) or None,
        "phases": {phase.name: round(phase.seconds, 3) for phase in checkpoint.phases},
    }


def seconds(checkpoint: CheckpointSummary) -> float:
    return round(sum(phase.seconds for phase in checkpoint.phases), 3)


def frozen_seconds(checkpoint: CheckpointSummary) -> float:
    """Of one after which the job went on."""
    return sum(phase.seconds for phase in checkpoint.phases if phase.name not in _UNFROZEN_PHASES)


def timestamp(unix_time: float) -> str:
    return datetime.datetime.fromtimestamp(unix_time, datetime.UTC).isoformat(timespec="seconds")

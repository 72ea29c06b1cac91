"""A job's numbered records, which give compare-and-swap from create-if-absent.

Whoever has read record n may create n + 1. Old records are pruned, so a stale writer can succeed
in creating one: it has won only if its number is also the highest.
"""

import re
import time
from collections.abc import Callable
from functools import partial

from reprise_agent.history.retention import retained
from reprise_agent.image.folder import JobFolder
from reprise_agent.image.manifest import MANIFESTS, PACKS, load_manifest, sequence_of, summarize
from reprise_agent.store.protocol import UNFINISHED, Missing
from reprise_proto.errors import Cause, RepriseError
from reprise_proto.v1.record_pb2 import CheckpointSummary, JobRecord

RECORDS = "records/"

_KEPT = 4
_DRAFT = re.compile(rf"([0-9]{{1,18}})\..*{re.escape(UNFINISHED)}")
_LARGEST = 8 << 20  # A command line can be 6 MiB.


def numbers(folder: JobFolder) -> list[int]:
    """Highest first."""
    names = folder.list(RECORDS)
    return sorted((int(n) for n in names if re.fullmatch(r"[1-9][0-9]{0,17}", n)), reverse=True)


def newest(folder: JobFolder, say: Callable[[str], None] = lambda _: None) -> JobRecord | None:
    """The newest authentic record, under the highest number in use. None only for a new job."""
    # A job may have begun between the two listings, so the first is repeated.
    found = numbers(folder) or (numbers(folder) if folder.list(MANIFESTS) else None)
    if found is None:
        return None
    trouble = f"{folder.shown(RECORDS)} is empty, though there are checkpoints."
    for number in found[: 4 * _KEPT]:
        try:
            record = _listed(folder, number)
        except RepriseError as error:
            if isinstance(error, Missing) and numbers(folder) != found:
                return newest(folder, say)  # It was pruned meanwhile.
            if error.cause not in (Cause.DATA_LOSS, Cause.NOT_FOUND):
                raise
            trouble = error.what if number == found[0] else trouble
            continue
        if number != found[0]:
            say(f'{trouble} Using an older record of "{folder.name}".')
            record.number = found[0]
            adopt_checkpoints(folder, record)
        return record
    raise RepriseError(
        f'no record of "{folder.name}" can be used: {trouble}',
        "Restore the job's folder from a backup, or drop the job with `reprise rm`.",
        Cause.DATA_LOSS,
    )


def _listed(folder: JobFolder, number: int) -> JobRecord:
    """One that is missing and still listed is no damage yet: the store may have been unmounted."""
    read = partial(folder.get, f"{RECORDS}{number}", JobRecord, _LARGEST)
    try:
        return read()
    except Missing:
        if number not in numbers(folder):
            raise
    return read()


def adopt_checkpoints(folder: JobFolder, record: JobRecord) -> None:
    """Add what a lost record may have committed. Manifests are written last, so each is whole."""
    first = record.attempt.sequence or record.last_sequence + 1
    manifests = {sequence_of(n) or 0 for n in folder.list(MANIFESTS) if n.endswith(".manifest")}
    packs = {sequence_of(name) or 0 for name in folder.list(PACKS)}
    record.last_sequence = max(record.last_sequence, 0, *manifests, *packs)
    for sequence in sorted(sequence for sequence in manifests if sequence >= first):
        try:
            add_checkpoint(record, summarize(load_manifest(folder, sequence)))
        except RepriseError as error:
            if error.cause is not Cause.DATA_LOSS:
                raise
            # Listed all the same, so that a restore reports it and the job does not look new.
            add_checkpoint(record, CheckpointSummary(sequence=sequence))


def add_checkpoint(record: JobRecord, summary: CheckpointSummary) -> None:
    kept = JobRecord(checkpoints=retained([*record.checkpoints, summary], record.policy))
    del record.checkpoints[:]
    record.checkpoints.extend(kept.checkpoints)


def append(folder: JobFolder, record: JobRecord, *, touch: bool = True) -> bool:
    """Store a changed record under the next number.

    False means "read again": another writer came first, or has already built on this one. Without
    `touch` it keeps its time, which tells a restore when the job last wrote.
    """
    record.number += 1
    record.updated = time.time() if touch else record.updated
    created = folder.create(f"{RECORDS}{record.number}", record)
    return created and numbers(folder)[:1] == [record.number]


def prune(folder: JobFolder) -> None:
    """Also the drafts of numbers that are taken. A finished job has no next claim to do so."""
    found = numbers(folder)
    for number in found[_KEPT:]:
        folder.delete(f"{RECORDS}{number}")
    for name in folder.list(RECORDS) if found else ():
        if (draft := _DRAFT.fullmatch(name)) and int(draft[1]) <= found[0]:
            folder.delete(RECORDS + name)

"""Which of a batch script's earlier jobs a `reprise run` is. A pure decision.

A requeue runs the script again from its first line. Order alone cannot tell its runs apart, since
a script may skip some or start several at once. Nor can their variables and files, of which some
change with the allocation. So a fact counts only if it has told two runs of one allocation apart.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher

from reprise_proto.v1.record_pb2 import JobRecord, Pass

_FOLDER = "folder"
_STREAMS = {"input", "output"}


@dataclass(frozen=True)
class Known:
    name: str
    seen: Pass
    record: JobRecord | None
    """None until the run that came to it has claimed it."""

    @property
    def finished(self) -> bool:
        return bool(self.record and self.record.state == JobRecord.FINISHED)

    @property
    def running(self) -> bool:
        return not self.record or self.record.state == JobRecord.RUNNING


def differences(one: Pass, other: Pass) -> set[str]:
    return {f for f in {*one.facts, *other.facts} if one.facts.get(f) != other.facts.get(f)}


def family(new: Pass, known: Sequence[Known]) -> list[Known]:
    """Those with its name and command, in the order in which the script first came to them."""
    same = (
        k for k in known if (k.seen.asked_name, k.seen.command) == (new.asked_name, new.command)
    )
    return sorted(same, key=lambda k: k.seen.first_seen)


def waiting(new: Pass, known: Sequence[Known]) -> list[Known]:
    """Those that have work saved, and to which this allocation has not come."""
    saved = (k for k in known if k.record and k.record.checkpoints and not k.finished)
    return sorted(
        (k for k in saved if k.seen.attempt < new.attempt), key=lambda k: k.seen.first_seen
    )


def match(new: Pass, known: Sequence[Known], *, resume: bool = False) -> Known | None:
    """None if it is a job of its own."""
    if again := next((k for k in known if _is_repeat(new, k, resume)), None):
        return again
    alike = family(new, known)
    earlier = [k for k in alike if k.seen.attempt < new.attempt]
    telling = {_FOLDER}
    for _, together in itertools.groupby(sorted(alike, key=_attempt), _attempt):
        for one, other in itertools.pairwise(together):
            telling |= differences(one.seen, other.seen)
    exact = (k for k in earlier if not differences(new, k.seen))
    near = (k for k in earlier if _may_be(new, k, telling, known))
    chosen = (k for k in waiting(new, known) if resume and k.seen.asked_name == new.asked_name)
    return next(itertools.chain(exact, near, chosen), None)


def left_behind(new: Pass, command: Sequence[bytes], known: Sequence[Known]) -> Known | None:
    """The job with saved work that a run which matches none was most likely meant to continue."""

    def likeness(job: Known) -> float:
        return SequenceMatcher(None, command, job.record.job.command if job.record else []).ratio()

    nearest = max(waiting(new, known), key=likeness, default=None)
    done = (k for k in known if k.finished and k.seen.attempt < new.attempt)
    return None if nearest and any(likeness(k) > likeness(nearest) for k in done) else nearest


def is_overtaken(job: Known, known: Sequence[Known]) -> bool:
    ended = job.record.updated if job.record and job.finished else None
    return any(ended and k.record and not k.finished and k.seen.first_seen > ended for k in known)


def free_name(asked: str, known: Sequence[Known]) -> str:
    taken = {k.name for k in known}
    names = itertools.chain([asked], (f"{asked}.pass{number}" for number in itertools.count(2)))
    return next(name for name in names if name not in taken)


def _attempt(job: Known) -> int:
    return job.seen.attempt


def _is_repeat(new: Pass, job: Known, resume: bool) -> bool:
    """Of a run of this allocation. If that still runs, the second is refused."""
    if job.seen.id == new.id:
        return True
    if job.seen.attempt < new.attempt or job.seen.asked_name != new.asked_name:
        return False
    same = job.seen.command == new.command and not differences(new, job.seen)
    if job.finished:
        return resume and same and bool(job.record and job.record.exit_status)
    if job.running:  # Nothing would tell which pipe is whose.
        return same and (new.named or new.piped)
    return same or resume


def _may_be(new: Pass, job: Known, telling: set[str], known: Sequence[Known]) -> bool:
    changed = differences(new, job.seen) - set(job.seen.volatile)
    if changed & telling:
        return False
    if not job.finished:  # Another file and another variable are what a loop's next pass has.
        return not (changed & _STREAMS and changed - _STREAMS)
    # The script may have skipped it. But it would not skip a later one that is unfinished.
    later = (k for k in waiting(new, known) if k.seen.first_seen > job.seen.first_seen)
    return not changed or any(
        not (changed - _STREAMS) & differences(job.seen, k.seen) for k in later
    )

"""Choosing among a store's jobs, as `ls` and `rm` do."""

import fnmatch
import pwd
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from reprise_cli.options import STATES
from reprise_cli.report import is_refused, state_of
from reprise_proto.errors import Cause, RepriseError
from reprise_proto.units import parse_duration
from reprise_proto.v1.agent_pb2 import Job
from reprise_shim.job_requests import ids_of

_NOT_ONE_NAME = re.compile(r"[0-9_,]*|.*[*?\[].*")


@dataclass(frozen=True)
class Selection:
    """A job must meet each kind of condition that is given."""

    words: Sequence[str] = ()
    states: Sequence[str] = ()
    older_than: float | None = None

    @classmethod
    def of(
        cls,
        words: Sequence[str] | None,
        states: Sequence[str] | None,
        finished: bool,
        older_than: str | None,
    ) -> "Selection":
        wanted = [word for text in states or () for word in text.lower().replace(",", " ").split()]
        wanted += ["finished"] * finished
        for word in set(wanted).difference(STATES):
            raise _invalid(f"--state cannot be {word!r}: expected one of {', '.join(STATES)}.")
        if older_than and re.fullmatch(r"[0-9.\s]+", older_than):
            raise _invalid(f"--older-than {older_than} needs a unit, such as {older_than}d.")
        try:
            return cls(
                words or (), wanted, None if older_than is None else parse_duration(older_than)
            )
        except ValueError as error:
            raise _invalid(f"--older-than cannot be {older_than!r}: {error}.") from None

    @property
    def is_filtered(self) -> bool:
        return bool(self.states) or self.older_than is not None

    @property
    def is_everything(self) -> bool:
        return not (self.words or self.is_filtered)

    def chosen(self, jobs: Sequence[Job]) -> list[Job]:
        """In natural order."""
        named = {(job.owner, job.name) for word in self.words for job in meant_by(word, jobs)}
        found = (job for job in jobs if not self.words or (job.owner, job.name) in named)
        return sorted(filter(self._passes, found), key=lambda job: (job.owner, natural(job.name)))

    def _passes(self, job: Job) -> bool:
        states = {state_of(job), outcome_of(job), "failed" * is_refused(job)}
        if self.states and states.isdisjoint(self.states):
            return False
        idle = 0 if states & {"running", "unreadable"} else time.time() - job.updated
        return self.older_than is None or idle > self.older_than


def outcome_of(job: Job) -> str:
    if state_of(job) == "finished" and job.exit_status:
        return "failed"
    return "refused" if is_refused(job) else state_of(job)


def is_a_name(word: str) -> bool:
    """And cannot be a pattern or an id."""
    return not _NOT_ONE_NAME.fullmatch(word)


def meant_by(word: str, jobs: Sequence[Job]) -> list[Job]:
    """One that has it for its name comes first."""

    def names(job: Job) -> Iterator[str]:
        return filter(None, (job.name, *ids_of(job), job.description.scheduling.job_name))

    patterns = word.split(",") if re.fullmatch("[0-9_,]+", word) else [word]
    return [job for job in jobs if job.name == word] or [
        job for job in jobs if any(fnmatch.fnmatchcase(n, p) for n in names(job) for p in patterns)
    ]


def natural(name: str) -> list[tuple[str, int, str]]:
    """So that 2 comes before 10."""
    return [
        (text, int(digits or -1), digits) for text, digits in re.findall("([^0-9]*)([0-9]*)", name)
    ]


def uid_of(user: str | None) -> int | None:
    if user is None:
        return None
    try:
        return int(user) if re.fullmatch("[0-9]{1,9}", user) else pwd.getpwnam(user).pw_uid
    except (KeyError, ValueError):
        raise _invalid(f"--as-user cannot be {user!r}: there is no such user.") from None


def _invalid(what: str) -> RepriseError:
    return RepriseError(what, cause=Cause.INVALID_ARGUMENT)

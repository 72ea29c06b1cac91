"""The drill of a cluster: for each two kinds of node, a job is evicted from one to the other.

All the jobs go at once. Each one's story is a generator, which yields while it waits, so one look
at the scheduler serves them all, and an interruption finds a single thread.
"""

import contextlib
import enum
import re
import time
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from reprise_drill import job, runs
from reprise_drill.interruptions import deferred
from reprise_drill.kinds import Kind, few
from reprise_drill.verdicts import Verdict
from reprise_proto.errors import RepriseError
from reprise_proto.units import format_duration
from reprise_shim.reporter import Reporter

_STEP_SECONDS = 420
"""For all but waiting in the queue. By default Slurm delays a requeued job for three minutes."""
_DEAF_SECONDS = 60
_BEGAN = re.compile(rf"^{job.BEGAN} (\w+)$", re.M)
_ARRIVED = re.compile(rf"^{job.ARRIVED} (\w+) (\w+)$", re.M)


class State(enum.Enum):
    QUEUED = enum.auto()
    """It waits for a node."""
    ACTIVE = enum.auto()
    """It starts, runs or leaves."""
    PARKED = enum.auto()
    """It has been evicted, and waits to be told where to go."""
    ENDED = enum.auto()


@dataclass(frozen=True)
class Sighting:
    state: State
    why: str = ""
    """In the scheduler's words."""
    node: str = ""
    output: str = ""
    """Both streams, of all its runs."""


class Cluster(Protocol):
    """Its jobs are known by number. Each method has a time-out, and may raise RepriseError."""

    poll_seconds: float

    def submit(self, number: int, nodes: Sequence[str]) -> None:
        """The built-in job, to any one of `nodes`."""

    def look(self) -> None:
        """At all of the drill's jobs."""

    def sighting(self, number: int) -> Sighting:
        """As of the last look."""

    def evict(self, number: int) -> None: ...

    def send(self, number: int, nodes: Sequence[str]) -> None:
        """One that is parked."""

    def cancel(self, number: int) -> None:
        """Without waiting."""

    def clear(self) -> None:
        """All that the drill has made. What it cannot remove, it names."""


@dataclass
class Cell:
    origin: str
    target: str
    verdict: Verdict = "inconclusive"
    why: str = ""
    origin_node: str = ""
    target_node: str = ""
    seconds: float = 0
    restore: dict[str, Any] = field(default_factory=dict)


class _Settled(Exception):
    def __init__(self, verdict: Verdict, why: str) -> None:
        self.verdict, self.why = verdict, why


def drill(cluster: Cluster, kinds: Sequence[Kind], queue_wait: float, say: Reporter) -> list[Cell]:
    pairs = [(origin, target) for origin in kinds for target in kinds]
    trips = [_Trip(cluster, n, *pair, queue_wait) for n, pair in enumerate(pairs)]
    stories = {trip: trip.story() for trip in trips}
    say(f"evicting a job from each kind of node to each: {len(trips)} in all.")
    try:
        while True:
            for trip, story in list(stories.items()):
                if next(story, True):
                    del stories[trip]
                    say(f"{trip.cell.origin} to {trip.cell.target}: {trip.cell.verdict}.")
            if not stories:
                return [trip.cell for trip in trips]
            _look(cluster)
    finally:
        with deferred():
            say("cleaning up.")
            cluster.clear()


def _look(cluster: Cluster) -> None:
    deadline = time.monotonic() + _DEAF_SECONDS
    while True:
        time.sleep(cluster.poll_seconds)
        try:
            return cluster.look()
        except RepriseError:
            if time.monotonic() > deadline:
                raise


class _Trip:
    def __init__(
        self, cluster: Cluster, number: int, origin: Kind, target: Kind, queue_wait: float
    ) -> None:
        self.cell = Cell(origin.name, target.name)
        self._cluster = cluster
        self._number = number
        self._origin = origin
        self._target = target
        self._queue_wait = queue_wait
        self._submitted = False

    def story(self) -> Generator[None, None, None]:
        began, cell = time.monotonic(), self.cell
        try:
            self._foresee()
            yield from self._travel()
        except _Settled as end:
            cell.verdict, cell.why = end.verdict, end.why
        except RepriseError as error:
            cell.why = str(error)
        cell.seconds = round(time.monotonic() - began, 3)
        if self._submitted and cell.verdict != "passed":
            with contextlib.suppress(RepriseError):  # The clearing tries again.
                self._cluster.cancel(self._number)

    def _foresee(self) -> None:
        for kind in (self._origin, self._target):
            if not kind.usable:
                troubles = few([f"{node.name} is {node.trouble}" for node in kind.nodes])
                raise _Settled("inconclusive", f"No node of the kind takes jobs: {troubles}.")
        there, here = self._origin.architecture, self._target.architecture
        if there and here and there != here:
            raise _Settled("misfit", f"architecture: {there} at the checkpoint, {here} here")

    def _travel(self) -> Generator[None, None, None]:
        cluster, number, nodes = self._cluster, self._number, self._origin.usable
        with deferred():  # Or the job could arrive after the clearing.
            cluster.submit(number, nodes)
        self._submitted = True
        seen = yield from self._await("start", nodes, _has_begun)
        self.cell.origin_node = seen.node
        if not (token := _BEGAN.search(seen.output)):
            raise _Settled("failed", f"The job did not start{_on(seen)}: {_complaint(seen)}")

        cluster.evict(number)
        seen = yield from self._await("leave", nodes, lambda seen: seen.state is State.PARKED)
        if seen.state is not State.PARKED:
            raise _Settled("failed", f"The eviction ended the job: {_complaint(seen)}")

        nodes = self._target.usable
        nodes = [node for node in nodes if node != self.cell.origin_node] or nodes
        cluster.send(number, nodes)
        seen = yield from self._await("continue", nodes, _is_decided)
        self.cell.target_node = seen.node
        self._judge(seen, token[1])

    def _await(
        self, step: str, nodes: Sequence[str], done: Callable[[Sighting], bool]
    ) -> Generator[None, None, Sighting]:
        queued = active = 0.0
        while True:
            before = time.monotonic()
            yield
            seen = self._cluster.sighting(self._number)
            if seen.state is State.ENDED or done(seen):
                return seen
            if seen.state is State.QUEUED:
                queued += time.monotonic() - before
            else:
                active += time.monotonic() - before
            if queued > self._queue_wait:
                waited = (
                    f"{few(nodes)} had no room to {step} in {format_duration(self._queue_wait)}"
                )
                raise _Settled("inconclusive", f"{waited}: {seen.why or 'no reason is given'}")
            if active > _STEP_SECONDS:
                late = f"The job did not {step}{_on(seen)} in {format_duration(_STEP_SECONDS)}"
                raise _Settled("failed", f"{late}: {_complaint(seen)}")

    def _judge(self, seen: Sighting, token: str) -> None:
        if misfit := _told(seen, "misfit"):
            differences = misfit["text"].partition("\n")[2]
            if self._origin is not self._target:
                raise _Settled("misfit", differences)
            pair = f"{self.cell.origin_node} and {seen.node}"
            raise _Settled("failed", f"{pair} look alike to the scheduler, but {differences}")
        if len(_BEGAN.findall(seen.output)) > 1:
            why = _told(seen, "not-stopped").get("text") or (
                "It found no checkpoint. The nodes may not share the store, or the eviction may "
                "leave too little time."
            )
            raise _Settled("failed", f"The job started again{_on(seen)}. {why}")
        if not (arrived := _ARRIVED.search(seen.output)):
            raise _Settled("failed", f"The job did not continue{_on(seen)}: {_complaint(seen)}")
        if arrived.groups() != (token, job.cluster_job_result()):
            raise _Settled("failed", f"The job continued{_on(seen)}, but with another result.")
        if not (continued := _told(seen, "continued")):
            raise _Settled("inconclusive", "The job ended before the eviction: the clock was set.")
        self.cell.restore = continued["checkpoint"]
        moved = f"Evicted from {self.cell.origin_node}, it continued on {seen.node}"
        raise _Settled("passed", f"{moved} to the right result.")


def _has_begun(seen: Sighting) -> bool:
    return bool(_BEGAN.search(seen.output))


def _is_decided(seen: Sighting) -> bool:
    """Both would otherwise go on: the one to other nodes, the other to wait for an eviction."""
    return bool(_told(seen, "misfit")) or len(_BEGAN.findall(seen.output)) > 1


def _told(seen: Sighting, event: str) -> dict[str, Any]:
    return next((each for each in runs.messages(seen.output) if each["reprise"] == event), {})


def _on(seen: Sighting) -> str:
    return f" on {seen.node}" if seen.node else ""


def _complaint(seen: Sighting) -> str:
    if told := _told(seen, "error") or _told(seen, "not-stopped"):
        return str(told["text"])
    lines = [line for line in seen.output.splitlines() if not _BEGAN.match(line)][-3:]
    words = (next(iter(runs.messages(line)), {"text": line})["text"] for line in lines)
    return "\n".join(filter(None, (seen.why, *words))) or "no reason is given."

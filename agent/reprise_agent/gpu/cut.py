"""Bringing a job's NCCL ranks to a point at which all that they have issued can finish.

A collective waits for its peers, and the driver's lock waits for collectives, so stopping each rank
at its next call hangs. Here the target of each counter is its highest count in any rank, and a
process that is behind any target passes every call. If all follow one order of calls, none can pass
the furthest, and they meet there. README.md has the rule in full.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from reprise_agent.gpu.gate import Gate, Member, Mode, State
from reprise_agent.gpu.sharing import shared_gpu
from reprise_proto.errors import Cause, RepriseError
from reprise_proto.units import format_duration
from reprise_proto.v1.gpu_pb2 import NcclReading

Exchange = Callable[[bytes], list[bytes]]
"""Gives what each of the job's parts that use NCCL has passed to it."""

_TRIES = (1, 2, 4, 8, 15)
"""Shares of the time. Ranks that also wait for each other outside NCCL can spoil a try."""
_OPEN_SECONDS = 0.1
_LOOK_SECONDS = 0.002
_MOST_NAMED = 3


def alone(own: bytes) -> list[bytes]:
    return [own]


class Counts:
    """All that the job's processes have issued, by one reading of each."""

    def __init__(self, processes: Sequence[NcclReading.Process]) -> None:
        self.processes = processes
        self._highest: dict[tuple[int, ...], int] = defaultdict(int)
        self._ranks: dict[int, set[int]] = defaultdict(set)
        self._destroyed: set[int] = set()
        """By any rank."""
        for member in (member for process in processes for member in process.members):
            if member.ended:
                self._destroyed.add(member.communicator)
            self._ranks[member.communicator].add(member.rank)
            for key, count in zip(_keys(member), member.counts, strict=True):
                self._highest[key] = max(self._highest[key], count)

    def targets(self, member: Member) -> list[int]:
        return [self._highest[key] for key in _keys(member)]

    def hindrances(self) -> list[str]:
        """None at a cut."""
        behind = [
            f"{process.label} is behind: {lag}"
            for process in self.processes
            for member in process.members
            if not member.ended and (lag := self._lag(member, process.mode))
        ]
        return [*behind, *(f"{p.label} is in a call of NCCL" for p in self.processes if p.busy)]

    def check_whole(self) -> None:
        """Of a cut, where no rank can be on its way in."""
        if len({process.mode for process in self.processes if process.members}) > 1:
            raise RepriseError(
                "the job's processes have set NCCL up in different ways.",
                "Give all of them --nccl, the same NCCL and the same NCCL_P2P_DISABLE.",
            )
        if refusal := shared_gpu(self.processes):  # Between parts it shows no sooner.
            raise refusal
        for process in self.processes:
            for member in (member for member in process.members if not member.ended):
                if absent := {*range(member.size)} - self._ranks[member.communicator]:
                    raise RepriseError(
                        f"{process.label} has an NCCL communicator of {member.size} ranks, whose "
                        f"rank {min(absent)} has ended or is outside the job.",
                        "Start all ranks under one `reprise run`, or as the parts of one job.",
                    )

    def _lag(self, member: Member, mode: int) -> str:
        for counter, (count, target) in enumerate(
            zip(member.counts, self.targets(member), strict=True)
        ):
            if count < target:
                peer, receives = divmod(counter - 1, 2)
                what = f"{'receives from' if receives else 'sends to'} rank {peer}"
                return (
                    f"as rank {member.rank} of {member.size} it has issued {count} of {target} "
                    f"{what if counter else 'collectives'}"
                )
        if mode == Mode.SUSPENDS and member.communicator in self._destroyed:
            # To suspend it is a collective, which would wait for a rank that has left it.
            return f"as rank {member.rank} of {member.size} it has yet to destroy a communicator"
        return ""


def _keys(member: Member) -> Iterator[tuple[int, ...]]:
    """A rank's sends to another are the same counter as that one's receives from it."""
    yield (member.communicator,)
    for peer in range(member.size):
        yield member.communicator, member.rank, peer
        yield member.communicator, peer, member.rank


def reach_cut(find: Callable[[], list[Gate]], exchange: Exchange, seconds: float) -> list[Gate]:
    """Returns this node's gates, sealed. On any other way out the caller must open them.

    The parts act on the same readings, so they go through the same steps.
    """
    for share in _TRIES:
        gates, hindrances = _try(find, exchange, time.monotonic() + seconds * share / sum(_TRIES))
        if not hindrances:
            return gates
        for gate in gates:
            gate.set_state(State.OPEN)
        time.sleep(_OPEN_SECONDS)
    more = len(hindrances) - _MOST_NAMED
    raise RepriseError(
        f"NCCL's ranks did not come to the same point in {format_duration(seconds)}: "
        f"{'; '.join(hindrances[:_MOST_NAMED])}{f'; and {more} more' * (more > 0)}.",
        "A job cannot be saved while its ranks wait for one that is at other work. Checkpoint it "
        "again later.",
        Cause.DEADLINE_EXCEEDED,
    )


def _try(
    find: Callable[[], list[Gate]], exchange: Exchange, deadline: float
) -> tuple[list[Gate], list[str]]:
    sealed_at = None
    while True:
        for gate in (gates := find()):
            gate.set_state(State.CLOSING if sealed_at is None else State.SEALED)
        own = NcclReading(
            processes=[gate.read() for gate in gates], late=time.monotonic() > deadline
        )
        parts = [*map(NcclReading.FromString, exchange(own.SerializeToString()))]
        counts = Counts([process for part in parts for process in part.processes])
        if counts.processes == sealed_at or not counts.processes:
            counts.check_whole()
            return gates, []
        hindrances = counts.hindrances()
        if any(part.late for part in parts) and (hindrances or sealed_at):
            return gates, hindrances or ["its calls did not come to rest"]
        sealed_at = None if hindrances else counts.processes
        for gate, process in zip(gates, own.processes, strict=True):
            gate.set_targets(process.members, counts.targets)
        time.sleep(_LOOK_SECONDS)

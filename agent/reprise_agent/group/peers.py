"""The coordinator of a job on several nodes.

Each part cuts its own link before it freezes, and none connects it again until all are frozen. So
no part's image holds the effect of a packet whose sending another's lacks.
"""

import contextlib
import itertools
import os
import time
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property

from reprise_agent.group import overlay
from reprise_agent.group.addresses import NETWORK, address_of
from reprise_agent.group.barrier import (
    FAILED,
    JOINED,
    Barrier,
    latest_round,
    round_name,
    round_of,
    showing_life,
)
from reprise_agent.group.coordinator import Exchange, Phase, Progress
from reprise_agent.group.mailbox import Mailbox, about
from reprise_agent.group.network import JobNetwork, Names, Namespaces, start
from reprise_agent.history.claim import Claim
from reprise_agent.image.packer import Method
from reprise_agent.image.writer import Writer
from reprise_agent.job import Job
from reprise_agent.journal import identity_of
from reprise_agent.linux import namespaces
from reprise_agent.linux.network import Address
from reprise_proto.errors import RepriseError
from reprise_proto.v1.group_pb2 import GroupNote
from reprise_proto.v1.image_pb2 import Part
from reprise_proto.v1.worker_pb2 import Outcome, ProcessId, WorkerRequest

_UNDO = "meeting"
"""The journal's name for a round."""
_HELLO = "hello"
_EXCHANGES = "exchanges"


class Group:
    stops_at_once = False
    _barrier: Barrier
    """Of the round, or the try at a restore, that is in hand."""

    def __init__(
        self,
        job: Job,
        request: WorkerRequest,
        place: Namespaces,
        open_mailbox: Callable[[], Mailbox],
        phase: Phase,
    ) -> None:
        self.is_peer: Callable[[Address], bool] | None = self._is_peer
        self._job = job
        self._request = request
        self._place = place
        self._open_mailbox = open_mailbox
        self._phase = phase
        self._silence = request.heartbeat_seconds
        self._names_file = job.journal.folder / "names"
        self._tries = itertools.count(1)
        self._arrivals: list[GroupNote] = []
        self._descriptors: Mapping[str, int] = {}

    @contextlib.contextmanager
    def round(self) -> Iterator[bool]:
        number, waiting = latest_round(self._mailbox.look(), self._job.part)
        if self._request.checkpoint.follows and not waiting:
            yield False
            return
        name = round_name(number if waiting else number + 1)
        self._job.journal.save_undo(_UNDO, name)
        try:
            with showing_life(self._mailbox, self._silence), self._new_barrier(name):
                yield True
        finally:
            self._job.journal.save_undo(_UNDO, "")

    def join_exchange(self) -> Exchange:
        barrier, numbers = self._barrier, itertools.count()
        barrier.post(_EXCHANGES)

        def exchange(own: bytes) -> list[bytes]:
            stage, parts = f"{_EXCHANGES}{next(numbers)}", barrier.who(_EXCHANGES)
            barrier.post(stage, GroupNote(exchanged=own))
            barrier.wait(stage, parts)
            return [barrier.read(stage, part).exchanged for part in sorted(parts)]

        return exchange

    def new_writer(self, claim: Claim, method: Method, reason: str) -> Writer:
        job, barrier, stop = self._job, self._barrier, self._job.journal.stop()
        note = GroupNote(reason=stop or reason, stop=bool(stop))
        if job.run.HasField("evicted_by"):
            note.seconds_left = job.run.evicted_by - time.monotonic()
        if job.part:
            barrier.reach(JOINED, note, self._silence)
            return claim.join_checkpoint(barrier.read(JOINED, 0).sequence, job.part, method)
        with contextlib.ExitStack() as undo:
            writer = undo.enter_context(claim.new_checkpoint(method))
            note.sequence = writer.sequence
            barrier.reach(JOINED, note, self._silence)
            undo.pop_all()
        return writer

    @contextlib.contextmanager
    def link_down(self) -> Iterator[None]:
        with open(namespaces.opened(self._job.init.pid, "net")) as network:
            overlay.set_link(network.fileno(), False)
            try:
                yield
            finally:
                overlay.set_link(network.fileno(), True)

    def barrier(self, stage: str) -> None:
        with self._phase("barrier"):
            self._barrier.reach(stage)

    def agree(self, stop: str) -> str:
        if stop:
            self._barrier.post("stops", GroupNote(reason=stop))
        self.barrier("captured")
        reasons = {self._barrier.read("stops", part).reason for part in self._barrier.who("stops")}
        # An eviction's reason comes before that of a request, since it asks for a requeue.
        return min(reasons, key=lambda why: (why == "request", why), default="")

    def commit(self, writer: Writer, part: Part, why: str, moved: Progress, told: Outcome) -> None:
        barrier, index = self._barrier, self._job.part
        part.names.extend(self._names_file.read_text().split())
        if index:
            barrier.post("stored", GroupNote(part=writer.store_part(part, index, moved)))
            barrier.wait("committed", {0})
            told.checkpoint.CopyFrom(barrier.read("committed", 0).checkpoint)
        else:
            told.checkpoint.CopyFrom(writer.commit(part, why, moved, self._other_parts))
            barrier.post("committed", GroupNote(checkpoint=told.checkpoint))
            this = round_of(f"{barrier.name}-any")
            with contextlib.suppress(RepriseError):  # The next checkpoint finds them too.
                self._mailbox.erase(lambda topic: 0 < round_of(topic) < this)
        told.own_part.CopyFrom(writer.own_summary)

    def undo(self) -> None:
        job = self._job
        if not (name := job.journal.undo(_UNDO)):
            return
        job.journal.save_undo(_UNDO, "")
        if job.init.alive():
            with open(namespaces.opened(job.init.pid, "net")) as network:
                overlay.set_link(network.fileno(), True)
        self._mailbox.post(f"{name}-{FAILED}", about(RepriseError("its worker died.")))

    @contextlib.contextmanager
    def gathered(self, descriptors: Mapping[str, int]) -> Iterator[None]:
        self._descriptors = descriptors
        with showing_life(self._mailbox, self._silence):
            with self._phase("gather"), self._new_barrier("arrival") as barrier:
                with open(namespaces.opened(self._job.shim.pid, "net")) as node:
                    address, mtu = overlay.locate(node.fileno(), self._request.group)
                note = GroupNote(address=address, mtu=mtu, names=self._place.host_names())
                barrier.reach(_HELLO, note, self._job.run.request.group.wait_seconds)
                self._arrivals = [barrier.read(_HELLO, n) for n in sorted(self._mailbox.everyone)]
            yield

    def start(self) -> ProcessId | None:
        with self.attempt(), self._network([note.names for note in self._arrivals]) as made:
            overlay.set_link(made.network, True)
            self._barrier.reach("wired")
            return identity_of(start(self._job, made, self._descriptors)) if made.apart else None

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        with self._new_barrier(f"try{next(self._tries)}"):
            yield

    def await_files(self) -> None:
        """Part 0 goes first, so that no two put back the same shared file at once."""
        if self._job.part:
            self._barrier.wait("files", {0})

    def network(self, names: Names) -> contextlib.AbstractContextManager[JobNetwork]:
        if not self._job.part:
            self._barrier.post("files")
        return self._network(names)

    def connect(self, network: JobNetwork | None) -> None:
        """Not until all run: a part that fails later would reset the others' connections."""
        assert network
        self._barrier.reach("running")
        overlay.set_link(network.network, True)

    @cached_property
    def _mailbox(self) -> Mailbox:
        return self._open_mailbox()

    def _new_barrier(self, name: str) -> Barrier:
        self._barrier = Barrier(self._mailbox, name, self._silence)
        return self._barrier

    def _is_peer(self, address: Address) -> bool:
        return address in NETWORK and address != address_of(self._job.part)

    def _other_parts(self) -> list[Part]:
        others = self._mailbox.everyone - {0}
        self._barrier.wait("stored", others)
        return [self._barrier.read("stored", part).part for part in sorted(others)]

    @contextlib.contextmanager
    def _network(self, names: Names) -> Iterator[JobNetwork]:
        """With its link cut. It lasts while a process is in it, and the shim is there."""
        job, site, secret = self._job, self._request.group, self._mailbox.secret
        with contextlib.ExitStack() as opened, contextlib.ExitStack() as undo:
            opened.callback(os.close, node := namespaces.opened(job.shim.pid, "net"))
            opened.callback(os.close, network := self._place.open_network())
            overlay.unwire(network)  # It may have outlasted an earlier run.
            undo.callback(overlay.unwire, network)
            overlay.wire(node, network, job.part, self._arrivals, site, secret)
            for fd in (apart := self._place.join_peers(network, names, self._descriptors, undo)):
                opened.callback(os.close, fd)
            self._names_file.write_text(" ".join(names[job.part]))
            yield JobNetwork(network, apart, has_addresses=bool(apart))
            undo.pop_all()

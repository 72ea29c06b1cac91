"""The steps of a start or a restore at which a job's parts must agree."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from reprise_agent.group import overlay
from reprise_agent.group.barrier import Barrier, showing_life
from reprise_agent.group.mailbox import Mailbox
from reprise_agent.image.reader import Reader
from reprise_agent.linux import namespaces
from reprise_agent.worker import job_network
from reprise_agent.worker.job_network import JobNetwork
from reprise_agent.worker.journal import identity_of
from reprise_agent.worker.storage import mailbox_of
from reprise_agent.worker.task import Task
from reprise_proto.v1.group_pb2 import GroupNote

_HELLO = "hello"


class Homing:
    """One try at a restore, of a job on one node."""

    @contextlib.contextmanager
    def housed(self, reader: Reader) -> Iterator[JobNetwork | None]:
        """Entered once the files are back. None for the shim's own namespaces."""
        yield None

    def await_files(self) -> None:
        """Before this part puts its files back."""

    def await_restored(self) -> None:
        """Before the job runs."""

    def connect(self, home: JobNetwork | None) -> None:
        """Once it runs."""


class Party:
    """A job on one node."""

    @contextlib.contextmanager
    def homing(self) -> Iterator[Homing]:
        yield Homing()


class Reunion(Party):
    def __init__(self, task: Task, mailbox: Mailbox, places: list[GroupNote]) -> None:
        self.task = task
        self.mailbox = mailbox
        self.places = places
        self._tries = itertools.count(1)

    def start(self) -> None:
        names = [place.names for place in self.places]
        with (
            self._barrier() as barrier,
            job_network.made(self.task, self.mailbox, self.places, names) as home,
        ):
            overlay.set_link(home.network, True)
            barrier.reach("wired")
            if home.apart:  # Otherwise the shim can start it.
                self.task.outcome.init.CopyFrom(identity_of(job_network.start(self.task, home)))

    @contextlib.contextmanager
    def homing(self) -> Iterator[Homing]:
        with self._barrier() as barrier:
            yield _JointHoming(self, barrier)

    def _barrier(self) -> Barrier:
        return Barrier(self.mailbox, f"try{next(self._tries)}", self.task.order.heartbeat_seconds)


@dataclass
class _JointHoming(Homing):
    reunion: Reunion
    barrier: Barrier

    @contextlib.contextmanager
    def housed(self, reader: Reader) -> Iterator[JobNetwork]:
        joint = self.reunion
        if not joint.mailbox.index:
            self.barrier.post("files")
        with job_network.made(joint.task, joint.mailbox, joint.places, reader.part_names) as home:
            yield home

    def await_files(self) -> None:
        """Part 0 goes first, so that no two put back the same shared file at once."""
        if self.reunion.mailbox.index:
            self.barrier.wait("files", {0})

    def await_restored(self) -> None:
        self.barrier.reach("restored")

    def connect(self, home: JobNetwork | None) -> None:
        """Not until all run: a part that fails later would reset the others' connections."""
        assert home
        self.barrier.reach("running")
        overlay.set_link(home.network, True)


@contextlib.contextmanager
def gathered(task: Task) -> Iterator[Party]:
    """Once all the job's parts are there."""
    if not task.run.request.HasField("group"):
        yield Party()
        return
    mailbox, member = mailbox_of(task.order), task.run.request.group
    silence = task.order.heartbeat_seconds
    with showing_life(mailbox, silence):
        with task.phase("gather"), Barrier(mailbox, "arrival", silence) as barrier:
            with open(namespaces.opened(task.shim.pid, "net")) as node:
                address, mtu = overlay.locate(node.fileno(), task.order.group)
            names = job_network.present_names(task)
            barrier.reach(
                _HELLO, GroupNote(address=address, mtu=mtu, names=names), member.wait_seconds
            )
            places = [barrier.read(_HELLO, part) for part in sorted(mailbox.everyone)]
        yield Reunion(task, mailbox, places)

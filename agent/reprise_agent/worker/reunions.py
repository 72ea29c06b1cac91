"""The steps of a start or a restore at which a job's parts must agree."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from reprise_agent.group import wiring
from reprise_agent.group.board import Board
from reprise_agent.group.meeting import Meeting, showing_life
from reprise_agent.image.reader import Reader
from reprise_agent.linux import namespaces
from reprise_agent.worker import habitat
from reprise_agent.worker.habitat import Habitat
from reprise_agent.worker.journal import identity_of
from reprise_agent.worker.storage import board_of
from reprise_agent.worker.task import Task
from reprise_proto.v1.group_pb2 import GroupNote

_HELLO = "hello"


class Homing:
    """One try at a restore, of a job on one node."""

    @contextlib.contextmanager
    def housed(self, reader: Reader) -> Iterator[Habitat | None]:
        """Entered once the files are back. None for the shim's own namespaces."""
        yield None

    def await_files(self) -> None:
        """Before this part puts its files back."""

    def await_restored(self) -> None:
        """Before the job runs."""

    def connect(self, home: Habitat | None) -> None:
        """Once it runs."""


class Party:
    """A job on one node."""

    @contextlib.contextmanager
    def homing(self) -> Iterator[Homing]:
        yield Homing()


class Reunion(Party):
    def __init__(self, task: Task, board: Board, places: list[GroupNote]) -> None:
        self.task = task
        self.board = board
        self.places = places
        self._tries = itertools.count(1)

    def start(self) -> None:
        names = [place.names for place in self.places]
        with (
            self._meeting() as meeting,
            habitat.made(self.task, self.board, self.places, names) as home,
        ):
            wiring.set_link(home.network, True)
            meeting.reach("wired")
            if home.apart:  # Otherwise the shim can start it.
                self.task.outcome.init.CopyFrom(identity_of(habitat.start(self.task, home)))

    @contextlib.contextmanager
    def homing(self) -> Iterator[Homing]:
        with self._meeting() as meeting:
            yield _JointHoming(self, meeting)

    def _meeting(self) -> Meeting:
        return Meeting(self.board, f"try{next(self._tries)}", self.task.order.heartbeat_seconds)


@dataclass
class _JointHoming(Homing):
    reunion: Reunion
    meeting: Meeting

    @contextlib.contextmanager
    def housed(self, reader: Reader) -> Iterator[Habitat]:
        joint = self.reunion
        if not joint.board.index:
            self.meeting.post("files")
        with habitat.made(joint.task, joint.board, joint.places, reader.part_names) as home:
            yield home

    def await_files(self) -> None:
        """Part 0 goes first, so that no two put back the same shared file at once."""
        if self.reunion.board.index:
            self.meeting.wait("files", {0})

    def await_restored(self) -> None:
        self.meeting.reach("restored")

    def connect(self, home: Habitat | None) -> None:
        """Not until all run: a part that fails later would reset the others' connections."""
        assert home
        self.meeting.reach("running")
        wiring.set_link(home.network, True)


@contextlib.contextmanager
def gathered(task: Task) -> Iterator[Party]:
    """Once all the job's parts are there."""
    if not task.run.request.HasField("group"):
        yield Party()
        return
    board, member = board_of(task.order), task.run.request.group
    silence = task.order.heartbeat_seconds
    with showing_life(board, silence):
        with task.phase("gather"), Meeting(board, "arrival", silence) as meeting:
            with open(namespaces.opened(task.shim.pid, "net")) as node:
                address, mtu = wiring.locate(node.fileno(), task.order.group)
            names = habitat.present_names(task)
            meeting.reach(
                _HELLO, GroupNote(address=address, mtu=mtu, names=names), member.wait_seconds
            )
            places = [meeting.read(_HELLO, part) for part in sorted(board.everyone)]
        yield Reunion(task, board, places)

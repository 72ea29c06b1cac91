"""One node's side of the exchange, for both protocols."""

import base64
import collections
import contextlib
import itertools
import socket
import threading
from collections.abc import Callable, Sequence

from reprise_proto.errors import RepriseError
from reprise_shim.slurm.channel import Channel
from reprise_shim.slurm.mpi.choice import Offer
from reprise_shim.slurm.mpi.exchange import Kind, receive, send
from reprise_shim.slurm.mpi.plan import Plan

Gathered = Callable[[list[bytes]], None]
Answered = Callable[[bytes | None], None]


class Member:
    """Callbacks run on its one thread, and must not wait."""

    def __init__(
        self, connection: socket.socket, token: bytes, place: int, end: Callable[[], None]
    ) -> None:
        """`end` is called when the world has failed."""
        self._channel = Channel(connection)
        connection.sendall(token)
        send(self._channel, Kind.JOIN, place)
        if not (welcome := receive(self._channel)):
            raise RepriseError("the step's first srun is gone.")
        (told,) = welcome[1]
        self.plan = Plan(**told | {"offer": Offer(**told["offer"])})
        self.place = place
        self.ranks = self.plan.ranks[place]
        self.status = 0
        """Not 0 once the world has failed."""
        self.look_up: Callable[[int, Answered], None] = lambda _, answered: answered(None)
        """Answers another node's `ask` about a task of this one."""

        self._end = end
        self._places = self.plan.places()
        self._finalized: dict[int, bool] = {}
        self._gathering: dict[str, collections.deque[Gathered]] = {}
        self._asking: dict[int, Answered] = {}
        self._questions = itertools.count()
        self._leaving = False
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def begun(self, rank: int) -> None:
        self._finalized[rank] = False
        send(self._channel, Kind.BEGUN)

    def finalized(self, rank: int) -> None:
        self._finalized[rank] = True

    def exited(self, rank: int, status: int) -> None:
        """The others would wait for ever for one that never joined them, or failed among them."""
        ended = f"task {rank} has ended with status {status}"
        if rank not in self._finalized:
            send(self._channel, Kind.EXITED, status or 1, f"{ended} before MPI_Init")
        elif status and not self._finalized[rank]:
            send(self._channel, Kind.EXITED, status, f"{ended} before MPI_Finalize")
        else:
            send(self._channel, Kind.EXITED)

    def aborted(self, rank: int, code: int) -> None:
        self.fail(f"task {rank} has aborted with code {code}", code % 256 or 1)

    def fail(self, why: str, status: int = 1) -> None:
        send(self._channel, Kind.END, status, why)

    def gather(self, topic: str, ranks: Sequence[int] | None, data: bytes, done: Gathered) -> None:
        """Once for all of this node's tasks among `ranks`, which is None for the whole world."""
        topic = f"{topic} {ranks}"
        among = None if ranks is None else sorted({self._places[rank] for rank in ranks})
        self._gathering.setdefault(topic, collections.deque()).append(done)
        send(self._channel, Kind.GATHER, topic, among, _text(data))

    def ask(self, rank: int, answered: Answered) -> None:
        """For what a task on another node has published."""
        question = next(self._questions)
        self._asking[question] = answered
        send(self._channel, Kind.ASK, self._places[rank], question, rank)

    def leave(self) -> None:
        """Returns once the exchange has heard everything, so that `status` is final."""
        self._leaving = True
        with self._channel.connection as connection:
            with contextlib.suppress(OSError):  # The exchange is gone.
                connection.shutdown(socket.SHUT_WR)
            self._reader.join()

    def _read(self) -> None:
        while message := receive(self._channel):
            kind, fields = message
            if kind == Kind.GATHER:
                self._gathering[fields[0]].popleft()(list(map(base64.b64decode, fields[1])))
            elif kind == Kind.ASK:
                self._answer(*fields)
            elif kind == Kind.ANSWER:
                _, question, data = fields
                self._asking.pop(question)(None if data is None else base64.b64decode(data))
            elif kind == Kind.END:
                self.status = fields[0]
                self._end()
        if not self._leaving:
            self.status = self.status or 1
            self._end()

    def _answer(self, asker: int, question: int, rank: int) -> None:
        def answered(data: bytes | None) -> None:
            send(self._channel, Kind.ANSWER, asker, question, None if data is None else _text(data))

        self.look_up(rank, answered)


def _text(data: bytes) -> str:
    return base64.b64encode(data).decode()

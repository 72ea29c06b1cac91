"""Where the nodes of a step meet. The first `srun` hosts it, and each node is a member.

It gathers what the members bring to a barrier and gives all of it to each, and it alone decides
that the world has failed. All of this is checkpointed with the tasks, and so nothing in it has a
time limit: a wait ends because a process or a connection has.
"""

import enum
import hmac
import json
import socket
import threading
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from reprise_shim.slurm.channel import Channel
from reprise_shim.slurm.mpi.plan import Plan


class Kind(enum.IntEnum):
    """A message is one of these and a JSON list."""

    JOIN = 0
    BEGUN = 1
    EXITED = 2
    GATHER = 3
    ASK = 4
    ANSWER = 5
    END = 6


def send(channel: Channel, kind: Kind, *fields: object) -> None:
    channel.send(kind, json.dumps(fields).encode())


def receive(channel: Channel) -> tuple[Kind, list[Any]] | None:
    message = channel.receive()
    return (Kind(message[0]), json.loads(message[1])) if message else None


class Exchange:
    def __init__(self, plan: Plan, token: bytes, say: Callable[[str], None]) -> None:
        self.status = 0
        """Not 0 once the world has failed."""

        self._plan, self._token, self._say = plan, token, say
        self._lock = threading.Lock()
        self._members: dict[int, Channel] = {}
        self._running = [len(ranks) for ranks in plan.ranks]
        self._rounds: dict[str, dict[int, list[str]]] = {}
        self._of_all: set[str] = set()
        self._begun = False
        self._deserter: tuple[int, str] | None = None

    def listen(self, listener: socket.socket) -> None:
        def accept() -> None:
            while True:
                self.admit(listener.accept()[0])

        threading.Thread(target=accept, daemon=True).start()

    def admit(self, connection: socket.socket) -> None:
        threading.Thread(target=self._serve, args=[Channel(connection)], daemon=True).start()

    def expect_no_longer(self, place: int) -> None:
        """That node's `srun` has ended. If it had joined, its connection tells the rest."""
        with self._lock:
            if place not in self._members:
                self._left(place)

    def _serve(self, channel: Channel) -> None:
        with channel.connection:
            given = channel.exactly(len(self._token)) or b""
            if not (hmac.compare_digest(given, self._token) and (first := receive(channel))):
                return
            (place,) = first[1]
            with self._lock:
                self._members[place] = channel
                send(channel, Kind.JOIN, asdict(self._plan))
                if self.status:
                    send(channel, Kind.END, self.status)
            while message := receive(channel):
                with self._lock:
                    self._handle(place, *message)
                    self._judge()
            with self._lock:
                self._left(place)

    def _handle(self, place: int, kind: Kind, fields: list[Any]) -> None:
        if kind == Kind.BEGUN:
            self._begun = True
        elif kind == Kind.EXITED:
            self._running[place] -= 1
            if fields and not self._deserter:
                self._deserter = (fields[0], fields[1])
        elif kind == Kind.GATHER:
            self._gather(place, *fields)
        elif kind == Kind.END:
            self._fail(*fields)
        else:  # It is for the member that it names first, which is told the sender in its place.
            send(self._members[fields[0]], kind, place, *fields[1:])

    def _gather(self, place: int, topic: str, among: list[int] | None, data: str) -> None:
        """`among` are the places that take part, or None if every task does."""
        brought = self._rounds.setdefault(topic, {})
        brought.setdefault(place, []).append(data)
        if among is None:
            among = list(range(len(self._running)))
            self._of_all.add(topic)
        if all(brought.get(each) for each in among):
            gathered = [brought[each].pop(0) for each in among]
            for each in among:
                send(self._members[each], Kind.GATHER, topic, gathered)

    def _left(self, place: int) -> None:
        if self._running[place] and not self._deserter:
            self._deserter = (1, f"the tasks on {self._plan.nodes[place]} are lost")
        self._running[place] = 0
        self._judge()

    def _judge(self) -> None:
        if self._begun and self._deserter:
            self._fail(*self._deserter)
        for brought in (self._rounds[topic] for topic in self._of_all):
            if any(brought.values()):
                for place, ranks in enumerate(self._plan.ranks):
                    if self._running[place] < len(ranks) and not brought.get(place):
                        node = self._plan.nodes[place]
                        self._fail(1, f"a task on {node} has ended while others wait for it")

    def _fail(self, status: int, why: str) -> None:
        if not self.status:
            self.status = status
            self._say(f"{why}, so the step is ended.")
            for member in self._members.values():
                send(member, Kind.END, status)

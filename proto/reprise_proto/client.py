"""A typed client of the agent on this node.

with Client("/run/reprise") as agent:
    for job in agent.call(agent.stub.List, ListRequest()).jobs:
        print(job.name)
"""

import abc
import os
import socket
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Self, TypeVar
from urllib.parse import quote

import grpc

from reprise_proto.errors import Cause, RepriseError
from reprise_proto.problems import cause_named
from reprise_proto.v1.agent_pb2 import Event, EventsRequest
from reprise_proto.v1.agent_pb2_grpc import AgentStub

DOOR = "door"
SOCKET = "grpc"
TOKEN_KEY = "reprise-token"
REFUSAL_KEY = "reprise-refusal"
"""Trailing metadata that tells the agent's own errors from those of the transport."""

_DOOR_SECONDS = 30
OPTIONS = (
    ("grpc.max_metadata_size", 1 << 20),
    ("grpc.max_receive_message_length", 64 << 20),
    ("grpc.enable_http_proxy", 0),
    # The default waits a second, and then longer, for an agent that has already come back.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 200),
)

Request = TypeVar("Request")
Response = TypeVar("Response")
Metadata = tuple[tuple[str, str], ...]


class Unreachable(RepriseError):
    """The agent is not there, or went away during the call. Every call is safe to repeat."""


class Link(abc.ABC):
    """Calls on a channel, which raise RepriseError.

    Safe to use from several threads, and across restarts of the agent.
    """

    def __init__(self, channel: grpc.Channel) -> None:
        self.channel = channel
        self.closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.closed = True
        self.channel.close()

    def call(
        self,
        method: "grpc.UnaryUnaryMultiCallable[Request, Response]",
        request: Request,
        timeout: float | None = None,
        descriptors: Mapping[str, int] | None = None,
    ) -> Response:
        with self._admitted(descriptors or {}) as metadata, self._explaining():
            return method(request, timeout=timeout, metadata=metadata)

    def stream(
        self, method: "grpc.UnaryStreamMultiCallable[Request, Response]", request: Request
    ) -> Iterator[Response]:
        with self._admitted({}) as metadata, self._explaining():
            stream = method(request, metadata=metadata)
            try:
                yield from stream
            finally:
                stream.cancel()

    def _admitted(self, descriptors: Mapping[str, int]) -> AbstractContextManager[Metadata]:
        return nullcontext(())

    @abc.abstractmethod
    def _lost(self, details: str) -> Unreachable: ...

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            raise self._explained(error) from None

    def _explained(self, error: grpc.RpcError) -> RepriseError:
        code, details = error.code().name, error.details() or ""
        if any(item[0] == REFUSAL_KEY for item in error.trailing_metadata() or ()):  # type: ignore[index]
            what, _, cure = details.partition("\n")
            return RepriseError(what, cure, cause_named(code))
        # A token that is not known was given out by an agent that has since been replaced.
        if code in ("UNAVAILABLE", "CANCELLED", "UNAUTHENTICATED"):
            return self._lost(details)
        return RepriseError(f"the call to the agent failed: {details}.", cause=cause_named(code))


class Client(Link):
    def __init__(self, runtime_dir: Path | str) -> None:
        self.runtime_dir = Path(runtime_dir)
        options = (*OPTIONS, ("grpc.default_authority", "localhost"))
        super().__init__(grpc.insecure_channel(address(self.runtime_dir), options))
        self.stub = AgentStub(self.channel)

    def events(self, request: EventsRequest) -> Iterator[Event]:
        return self.stream(self.stub.Events, request)

    @contextmanager
    def _admitted(self, descriptors: Mapping[str, int]) -> Iterator[Metadata]:
        """A token is good, and the agent keeps the descriptors, while the door stays open."""
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as door:
            try:
                door.settimeout(_DOOR_SECONDS)
                door.connect(str(self.runtime_dir / DOOR))
                greeting = " ".join(["hello", *descriptors]).encode()
                socket.send_fds(door, [greeting], list(descriptors.values()), socket.MSG_NOSIGNAL)
                word, _, rest = door.recv(4096).decode().partition(" ")
            except OSError as error:
                raise self._unreachable(error.strerror or str(error)) from None
            if word == "refused":
                raise RepriseError(rest, cause=Cause.RESOURCE_EXHAUSTED)
            if word != "token":
                raise self._unreachable("it hung up")
            yield ((TOKEN_KEY, rest),)

    def _lost(self, details: str) -> Unreachable:
        return self._unreachable("the connection was lost")

    def _unreachable(self, why: str) -> Unreachable:
        return Unreachable(
            f"cannot reach the agent at {self.runtime_dir} on {os.uname().nodename}: {why}.",
            "An administrator starts it with `systemctl start reprise-agent`, or `reprise agent`.",
            Cause.UNAVAILABLE,
        )


def address(runtime_dir: Path) -> str:
    return f"unix:{quote(os.fsencode(runtime_dir / SOCKET))}"

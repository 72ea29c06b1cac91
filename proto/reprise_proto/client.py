"""A typed client of the agent on this node.

with Client("/run/reprise") as agent:
    for job in agent.call(agent.stub.List, ListRequest()).jobs:
        print(job.name)
"""

import os
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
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
_OPTIONS = (
    ("grpc.max_metadata_size", 1 << 20),
    ("grpc.max_receive_message_length", 64 << 20),
    ("grpc.enable_http_proxy", 0),
    ("grpc.default_authority", "localhost"),
    # The default waits a second, and then longer, for an agent that has already come back.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 200),
)

Request = TypeVar("Request")
Response = TypeVar("Response")


class Unreachable(RepriseError):
    """The agent is not there, or went away during the call. Every call is safe to repeat."""


class Client:
    """Safe to use from several threads, and across restarts of the agent."""

    def __init__(self, runtime_dir: Path | str) -> None:
        self.runtime_dir = Path(runtime_dir)
        self._channel = grpc.insecure_channel(address(self.runtime_dir), _OPTIONS)
        self.stub = AgentStub(self._channel)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._channel.close()

    def call(
        self,
        method: "grpc.UnaryUnaryMultiCallable[Request, Response]",
        request: Request,
        timeout: float | None = None,
        descriptors: Mapping[str, int] | None = None,
    ) -> Response:
        """Raises RepriseError."""
        with self._admitted(descriptors or {}) as metadata:
            return method(request, timeout=timeout, metadata=metadata)

    def events(self, request: EventsRequest) -> Iterator[Event]:
        with self._admitted({}) as metadata:
            stream = self.stub.Events(request, metadata=metadata)
            try:
                yield from stream
            finally:
                stream.cancel()

    @contextmanager
    def _admitted(self, descriptors: Mapping[str, int]) -> Iterator[tuple[tuple[str, str]]]:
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
            try:
                yield ((TOKEN_KEY, rest),)
            except grpc.RpcError as error:
                raise self._explained(error) from None

    def _explained(self, error: grpc.RpcError) -> RepriseError:
        code, details = error.code().name, error.details() or ""
        if any(item[0] == REFUSAL_KEY for item in error.trailing_metadata() or ()):  # type: ignore[index]
            what, _, cure = details.partition("\n")
            return RepriseError(what, cure, cause_named(code))
        # A token that is not known was given out by an agent that has since been replaced.
        if code in ("UNAVAILABLE", "CANCELLED", "UNAUTHENTICATED"):
            return self._unreachable("the connection was lost")
        return RepriseError(f"the call to the agent failed: {details}.", cause=cause_named(code))

    def _unreachable(self, why: str) -> Unreachable:
        return Unreachable(
            f"cannot reach the agent at {self.runtime_dir} on {os.uname().nodename}: {why}.",
            "An administrator starts it with `systemctl start reprise-agent`, or `reprise agent`.",
            Cause.UNAVAILABLE,
        )


def address(runtime_dir: Path) -> str:
    return f"unix:{quote(os.fsencode(runtime_dir / SOCKET))}"

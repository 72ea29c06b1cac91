"""The one place that every call passes, local or remote: who it is from, and how it ends."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import grpc
import structlog
from google.protobuf.message import Message

from reprise_agent.runs.node import Caller
from reprise_agent.service.peer_auth import PeerAuth
from reprise_proto.client import REFUSAL_KEY, TOKEN_KEY
from reprise_proto.errors import Cause, RepriseError
from reprise_proto.problems import printable

Context = grpc.ServicerContext


@dataclass(frozen=True)
class Remote:
    """A caller over TCP, as its certificate names it."""

    name: str
    role: str
    serial: str
    address: str


@dataclass
class Call:
    method: str
    request: Message
    context: Context
    caller: Caller | Remote | None = None

    def comes_from(self, caller: Caller | Remote) -> None:
        """As soon as that is known, so also for a call that is then refused."""
        self.caller = caller
        for observer in CALL_OBSERVERS:
            observer.began(self)

    @contextlib.contextmanager
    def through(self, auth: PeerAuth) -> Iterator[Caller]:
        metadata = self.context.invocation_metadata()
        tokens = (str(value) for key, value in metadata if key == TOKEN_KEY)
        with auth.caller(next(tokens, "")) as caller:
            self.comes_from(caller)
            yield caller


class CallObserver(Protocol):
    def began(self, call: Call) -> None: ...

    def answered(self, call: Call, error: Exception | None) -> None: ...


CALL_OBSERVERS: list[CallObserver] = []
"""Of every listener in this process."""


@contextlib.contextmanager
def answering(request: Message, context: Context, method: str = "") -> Iterator[Call]:
    """`method` is needed only where the request is not named after it."""
    call = Call(method or request.DESCRIPTOR.name.removesuffix("Request"), request, context)
    try:
        with _observed(call):
            yield call
    except RepriseError as error:
        # A local token that is not known comes from an earlier agent, and a new one would do.
        if call.caller or error.cause is not Cause.UNAUTHENTICATED:
            context.set_trailing_metadata(((REFUSAL_KEY, "1"),))
        context.abort(grpc.StatusCode[error.cause.name], printable(str(error)))
    except Exception as error:
        structlog.get_logger().exception("call failed")
        context.abort(grpc.StatusCode.INTERNAL, printable(repr(error)))


@contextlib.contextmanager
def _observed(call: Call) -> Iterator[None]:
    failure = None
    try:
        yield
    except Exception as error:
        failure = error
        raise
    finally:
        for observer in CALL_OBSERVERS:
            observer.answered(call, failure)

"""Requests for a checkpoint that reach the claimant through the store, and their answers.

An id starts with its claim's, so a request that is left behind never stops a later run.
"""

import os
from collections.abc import Collection
from typing import NamedTuple, TypeVar

from reprise_agent.image.folder import JobFolder
from reprise_agent.store.protocol import Missing
from reprise_proto.errors import Cause, RepriseError
from reprise_proto.v1.record_pb2 import JobRecord, StoredAnswer, StoredRequest

M = TypeVar("M", StoredRequest, StoredAnswer)

REQUESTS = "requests/"

_ASK, _ANSWER = ".ask", ".answer"
_LARGEST = 1 << 20


class CheckpointRequest(NamedTuple):
    id: str
    stop: bool


def ask(folder: JobFolder, record: JobRecord, stop: bool) -> str:
    request_id = f"{record.claim.id}-{os.urandom(8).hex()}"
    after = record.checkpoints[0].sequence if record.checkpoints else 0
    folder.put(REQUESTS + request_id + _ASK, StoredRequest(stop=stop, after=after))
    return request_id


def is_for(request_id: str, claim_id: str) -> bool:
    return request_id.startswith(f"{claim_id}-")


def asked(folder: JobFolder, request_id: str) -> StoredRequest | None:
    return _load(folder, request_id + _ASK, StoredRequest)


def waiting(folder: JobFolder, claim_id: str, known: Collection[str]) -> list[CheckpointRequest]:
    names = set(folder.list(REQUESTS))
    ids = sorted(n.removesuffix(_ASK) for n in names if n.endswith(_ASK) and n.isascii())
    return [
        CheckpointRequest(request_id, request.stop)
        for request_id in ids
        if is_for(request_id, claim_id)
        and request_id not in known
        and request_id + _ANSWER not in names
        and (request := asked(folder, request_id)) is not None
    ]


def answer(folder: JobFolder, request_id: str, outcome: int | RepriseError) -> None:
    if isinstance(outcome, RepriseError):
        # File names in a message need not be UTF-8, and protobuf's strings must.
        what, cure = (t.encode(errors="replace").decode() for t in (outcome.what, outcome.cure))
        stored = StoredAnswer(what=what, cure=cure, cause=outcome.cause.name)
    else:
        stored = StoredAnswer(sequence=outcome)
    folder.put(REQUESTS + request_id + _ANSWER, stored)


def outcome(folder: JobFolder, request_id: str) -> int | RepriseError | None:
    stored = _load(folder, request_id + _ANSWER, StoredAnswer)
    if stored is None:
        return None
    if not stored.cause:
        return stored.sequence
    cause = Cause.__members__.get(stored.cause, Cause.INTERNAL)
    return RepriseError(stored.what, stored.cure, cause)


def withdraw(folder: JobFolder, request_id: str) -> None:
    # In this order, or a restarted agent could take it for unanswered.
    folder.delete(REQUESTS + request_id + _ASK)
    folder.delete(REQUESTS + request_id + _ANSWER)


def _load(folder: JobFolder, name: str, kind: type[M]) -> M | None:
    """What is not authentic was not said."""
    try:
        return folder.get(REQUESTS + name, kind, _LARGEST)
    except RepriseError as error:
        if isinstance(error, Missing) or error.cause is Cause.DATA_LOSS:
            return None
        raise

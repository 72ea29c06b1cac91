"""How fast one operation may use the store."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from reprise_agent.image.keys import RootKey
from reprise_agent.journal import Journal, process_of
from reprise_agent.pacing.budget import Budget
from reprise_agent.pacing.lease_table import LeaseTable
from reprise_agent.pacing.leaseholder import Wish
from reprise_agent.pacing.paced import Paced
from reprise_agent.pacing.pacer import Pacer
from reprise_agent.store.protocol import Store
from reprise_proto.v1.pacing_pb2 import Lease, Passage
from reprise_proto.v1.worker_pb2 import WorkerRequest

_PASSAGE = "passage"
_LONGEST_DELAY = 300.0

_in_use: list[Paced] = []
"""A worker lives for one request."""


@contextlib.contextmanager
def pacing(request: WorkerRequest) -> Iterator[Callable[[Store], Store]]:
    asked, journal = request.run.request, Journal(Path(request.folder))
    budget = Budget.of(asked.job.store, asked.pacing, request.pacing)

    def wrap(store: Store) -> Store:
        if budget.cap == math.inf:
            return store
        paced = Paced(store, budget.cap)
        _in_use.append(paced)
        stack.callback(_note_passage, request, paced)
        if budget.shared:
            lease_table = LeaseTable(
                store, RootKey.load(Path(request.key_file)).leasing, request.run.uid
            )
            pacer = stack.enter_context(
                Pacer(paced, lease_table, budget, lambda: _wish(request, journal))
            )
            _await_turn(request, pacer)
        return paced

    with contextlib.ExitStack() as stack:
        yield wrap


def bytes_paced() -> int:
    """Grows while a writer waits for its turn, when little else does."""
    return sum(paced.meter.moved for paced in _in_use)


def held_seconds(journal: Journal, operation_id: str) -> float:
    """How long pacing held that operation back."""
    with contextlib.suppress(FileNotFoundError):
        passage = Passage.FromString((journal.folder / _PASSAGE).read_bytes())
        if passage.operation_id == operation_id:
            return passage.held_seconds
    return 0.0


def _await_turn(request: WorkerRequest, pacer: Pacer) -> None:
    """A job had better run than wait frozen. It is frozen just in time to have bytes ready."""
    lead = 2 * max(1.0, request.checkpoint.setup_seconds)
    patience = time.monotonic() + _LONGEST_DELAY
    client = process_of(request.run.init if request.HasField("checkpoint") else request.run.shim)
    while pacer.wait > lead and time.monotonic() < patience and client.alive():
        time.sleep(0.02)


def _note_passage(request: WorkerRequest, paced: Paced) -> None:
    passage = Passage(operation_id=request.operation_id, held_seconds=paced.meter.held_seconds)
    with contextlib.suppress(OSError):  # The planner only gets more careful without it.
        Path(request.folder, _PASSAGE).write_bytes(passage.SerializeToString())


def _wish(request: WorkerRequest, journal: Journal) -> Wish:
    """Asked again and again, since a stop takes over the checkpoint that is under way."""
    if request.HasField("restore"):
        return Wish(Lease.NEED_AWAITED, request.run.checkpoints[0].stored_bytes)
    if request.HasField("rehearse"):
        return Wish(Lease.NEED_ROUTINE, request.run.checkpoints[0].stored_bytes)
    size, stop = request.checkpoint.expected_bytes, journal.stop()
    if stop and (run := journal.run()).HasField("evicted_by"):
        return Wish(Lease.NEED_DEADLINE, size, run.evicted_by)
    routine = request.checkpoint.reason == "periodic" and not stop
    return Wish(Lease.NEED_ROUTINE if routine else Lease.NEED_AWAITED, size)

"""How fast one operation may use the store."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from reprise_agent.image.keys import RootKey
from reprise_agent.pacing.budget import Budget
from reprise_agent.pacing.lease_table import LeaseTable
from reprise_agent.pacing.leaseholder import Wish
from reprise_agent.pacing.paced import Paced
from reprise_agent.pacing.pacer import Pacer
from reprise_agent.store.protocol import Store
from reprise_agent.worker.journal import Journal, process_of
from reprise_proto.v1.pacing_pb2 import Lease, Passage
from reprise_proto.v1.worker_pb2 import Order

_PASSAGE = "passage"
_LONGEST_DELAY = 300.0

_in_use: list[Paced] = []
"""A worker lives for one order."""


@contextlib.contextmanager
def pacing(order: Order) -> Iterator[Callable[[Store], Store]]:
    request, journal = order.run.request, Journal(Path(order.folder))
    budget = Budget.of(request.job.store, request.pacing, order.pacing)

    def wrap(store: Store) -> Store:
        if budget.cap == math.inf:
            return store
        paced = Paced(store, budget.cap)
        _in_use.append(paced)
        stack.callback(_note_passage, order, paced)
        if budget.shared:
            lease_table = LeaseTable(
                store, RootKey.load(Path(order.key_file)).leasing, order.run.uid
            )
            pacer = stack.enter_context(
                Pacer(paced, lease_table, budget, lambda: _wish(order, journal))
            )
            _await_turn(order, pacer)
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


def _await_turn(order: Order, pacer: Pacer) -> None:
    """A job had better run than wait frozen. It is frozen just in time to have bytes ready."""
    lead = 2 * max(1.0, order.checkpoint.setup_seconds)
    patience = time.monotonic() + _LONGEST_DELAY
    client = process_of(order.run.init if order.HasField("checkpoint") else order.run.shim)
    while pacer.wait > lead and time.monotonic() < patience and client.alive():
        time.sleep(0.02)


def _note_passage(order: Order, paced: Paced) -> None:
    passage = Passage(operation_id=order.operation_id, held_seconds=paced.meter.held_seconds)
    with contextlib.suppress(OSError):  # The planner only gets more careful without it.
        Path(order.folder, _PASSAGE).write_bytes(passage.SerializeToString())


def _wish(order: Order, journal: Journal) -> Wish:
    """Asked again and again, since a stop takes over the checkpoint that is under way."""
    if order.HasField("restore"):
        return Wish(Lease.NEED_AWAITED, order.run.checkpoints[0].stored_bytes)
    if order.HasField("rehearse"):
        return Wish(Lease.NEED_ROUTINE, order.run.checkpoints[0].stored_bytes)
    size, stop = order.checkpoint.expected_bytes, journal.stop()
    if stop and (run := journal.run()).HasField("evicted_by"):
        return Wish(Lease.NEED_DEADLINE, size, run.evicted_by)
    routine = order.checkpoint.reason == "periodic" and not stop
    return Wish(Lease.NEED_ROUTINE if routine else Lease.NEED_AWAITED, size)

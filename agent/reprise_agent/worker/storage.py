"""A worker's way into the job's store."""

from collections.abc import Callable
from pathlib import Path

from reprise_agent.history.catalog import Catalog
from reprise_agent.history.history import History
from reprise_agent.image.keys import RootKey
from reprise_agent.image.writer import Writer
from reprise_agent.store.location import open_store
from reprise_agent.store.protocol import Store
from reprise_agent.worker.journal import user_of
from reprise_proto.errors import Cause, RepriseError
from reprise_proto.v1.worker_pb2 import Order


def open_history(order: Order, paced: Callable[[Store], Store]) -> History:
    job, user = order.run.request.job, user_of(order.run)
    store = paced(open_store(job.store, user))
    history = Catalog(store, RootKey.load(Path(order.key_file)), user.uid).open(job.name)
    if history is None:
        raise RepriseError(
            f'"{job.name}" is no longer in the store {store.location}.',
            "Check that its file system is mounted.",
            Cause.NOT_FOUND,
        )
    return history


def new_writer(order: Order, history: History) -> Writer:
    return history.held(order.run.claim_id).new_checkpoint()

"""A worker's way into the job's store."""

import os
from collections.abc import Callable
from pathlib import Path

from reprise_agent.group.mailbox import Mailbox
from reprise_agent.history.catalog import Catalog
from reprise_agent.history.history import History
from reprise_agent.image.keys import RootKey
from reprise_agent.image.packer import Method
from reprise_agent.image.spool import Spool
from reprise_agent.store.access import buckets_beside
from reprise_agent.store.location import open_store
from reprise_agent.store.protocol import Store
from reprise_agent.worker.journal import Journal, user_of
from reprise_proto.errors import Cause, RepriseError
from reprise_proto.v1.worker_pb2 import Order


def store_of(order: Order) -> Store:
    buckets = buckets_beside(Path(order.key_file))
    return open_store(order.run.request.job.store, user_of(order.run), buckets)


def open_history(order: Order, paced: Callable[[Store], Store]) -> History:
    job, user = order.run.request.job, user_of(order.run)
    store = paced(store_of(order))
    history = Catalog(store, RootKey.load(Path(order.key_file)), user.uid).open(job.name)
    if history is None:
        raise RepriseError(
            f'"{job.name}" is no longer in the store {store.location}.',
            "Check that its file system is mounted.",
            Cause.NOT_FOUND,
        )
    return history


def mailbox_of(order: Order) -> Mailbox:
    """Never paced, since the job's other parts wait for each note."""
    folder = open_history(order, lambda store: store).folder
    return Mailbox(folder, order.run.claim_id, order.run.request.group)


def method_of(order: Order) -> Method:
    site, journal = order.storage, Journal(Path(order.folder))
    return Method(
        encoders=site.encoders,
        lanes=site.uploads or Method.lanes,
        spool=Spool(Path(os.fsdecode(site.spool)), site.spool_bytes),
        stopping=lambda: bool(journal.stop()),
    )

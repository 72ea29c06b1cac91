"""A worker's way into the job's store."""

import os
from collections.abc import Callable
from pathlib import Path

from reprise_agent.group.mailbox import Mailbox
from reprise_agent.history.catalog import Catalog
from reprise_agent.history.history import History
from reprise_agent.image.chunks import Cipher
from reprise_agent.image.keys import RootKey
from reprise_agent.image.packer import Method
from reprise_agent.image.spool import Spool
from reprise_agent.journal import Journal, user_of
from reprise_agent.store.access import buckets_beside
from reprise_agent.store.location import open_store
from reprise_agent.store.protocol import Store
from reprise_proto.errors import Cause, RepriseError
from reprise_proto.v1.worker_pb2 import WorkerRequest


def open_catalog(
    request: WorkerRequest, paced: Callable[[Store], Store] = lambda store: store
) -> Catalog:
    key, user = Path(request.key_file), user_of(request.run)
    store = open_store(request.run.request.job.store, user, buckets_beside(key))
    return Catalog(paced(store), RootKey.load(key), user.uid)


def open_history(request: WorkerRequest, catalog: Catalog) -> History:
    job = request.run.request.job
    if (history := catalog.open(job.name)) is None:
        raise RepriseError(
            f'"{job.name}" is no longer in the store {job.store}.',
            "Check that its file system is mounted.",
            Cause.NOT_FOUND,
        )
    return history


def mailbox_of(request: WorkerRequest) -> Mailbox:
    """Never paced, since the job's other parts wait for each note."""
    folder = open_history(request, open_catalog(request)).folder
    return Mailbox(folder, request.run.claim_id, request.run.request.group)


def method_of(request: WorkerRequest) -> Method:
    site, journal = request.storage, Journal(Path(request.folder))
    return Method(
        cipher=Cipher.AES_GCM if request.run.request.knows_format_2 else Cipher.AES_CTR,
        encoders=site.encoders,
        lanes=site.uploads or Method.lanes,
        spool=Spool(Path(os.fsdecode(site.spool)), site.spool_bytes),
        stopping=lambda: bool(journal.stop()),
    )

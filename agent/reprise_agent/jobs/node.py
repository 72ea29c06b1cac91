"""What all of an agent's runs share."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from reprise_agent.history.catalog import Catalog
from reprise_agent.image.keys import RootKey
from reprise_agent.jobs.events import Events
from reprise_agent.jobs.observer import Observer
from reprise_agent.jobs.workers import Workers
from reprise_agent.linux.credentials import User
from reprise_agent.linux.processes import Process
from reprise_agent.planning.agenda import Agenda
from reprise_agent.settings import Settings
from reprise_agent.store.access import buckets_beside
from reprise_agent.store.location import open_store
from reprise_agent.store.protocol import Store
from reprise_proto.v1.worker_pb2 import Container


@dataclass(frozen=True)
class Caller:
    """As the kernel named it."""

    user: User
    process: Process
    descriptors: dict[str, int]
    container: Container = field(default_factory=Container)
    """Empty outside a pod."""


@dataclass(frozen=True)
class Node:
    settings: Settings
    shared_dir: Path
    """Holds what outlasts a run: `criu`, which is private, and `logs`."""

    observers: Sequence[Observer] = ()
    events: Events = field(default_factory=Events)
    workers: Workers = field(default_factory=Workers)
    agenda: Agenda = field(default_factory=Agenda)

    @property
    def name(self) -> str:
        given = os.environ.get("NODE_NAME") if self.settings.kubernetes else None
        return given or os.uname().nodename

    def open_store(self, location: str, user: User) -> Store:
        return open_store(location, user, buckets_beside(self.settings.key_file))

    def catalog(self, store: str, user: User) -> Catalog:
        return Catalog(self.open_store(store, user), RootKey.load(self.settings.key_file), user.uid)

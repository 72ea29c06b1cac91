"""Where and how checkpoints are kept."""

import os
from pathlib import Path
from typing import Annotated

from reprise_core import xdg
from reprise_core.options.fields import Options
from reprise_core.options.values import (
    AGENT_ONLY,
    PATH,
    Duration,
    Flag,
    Location,
    Size,
    Switch,
    Text,
    whole_number,
)
from reprise_proto.v1.storage_pb2 import StoragePolicy, StorageSite

Count = Annotated[int, whole_number(1, 1000)]


class StorageOptions(Options):
    store: Annotated[Text | None, PATH, Flag("Where checkpoints are kept.", "PATH|URL")] = None
    keep: Annotated[Count | None, Flag("How many checkpoints are kept (2).", "N")] = None
    pin: Annotated[Switch | None, Flag("Keep the checkpoints after the job has ended.")] = None
    expire: Annotated[
        Duration | None, Flag("Drop a failed or cancelled job's checkpoints then (30d).", "TIME")
    ] = None
    encrypt: Annotated[Switch | None, Flag("Encrypt the job's memory and files (on).")] = None

    key: Annotated[Location | None, PATH, AGENT_ONLY] = None
    heartbeat: Annotated[Duration, AGENT_ONLY] = 30.0
    spool: Annotated[Location, PATH, AGENT_ONLY] = Path("/var/tmp")
    spool_size: Annotated[Size, AGENT_ONLY] = 32_000_000_000
    encoders: Annotated[Count | None, AGENT_ONLY] = None
    restore_cores: Annotated[Count | None, AGENT_ONLY] = None
    uploads: Annotated[Count, AGENT_ONLY] = 4

    @property
    def store_location(self) -> str:
        """An absolute path or a URL."""
        return self.store or str(xdg.state_folder() / "store")

    def storage_policy(self) -> StoragePolicy:
        return StoragePolicy(
            keep=self.keep, pin=self.pin, encrypt=self.encrypt, expire_seconds=self.expire
        )

    def storage_site(self) -> StorageSite:
        return StorageSite(
            spool=os.fsencode(self.spool),
            spool_bytes=self.spool_size,
            encoders=self.encoders or 0,
            uploads=self.uploads,
            restore_cores=self.restore_cores or 0,
        )

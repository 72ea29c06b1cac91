"""Where and how checkpoints are kept."""

from typing import Annotated

from pydantic import BaseModel

from reprise_agent import xdg
from reprise_agent.options.values import AGENT_ONLY, PATH, Duration, Flag, Location, Text
from reprise_proto.v1.storage_pb2 import StoragePolicy, StorageSite


class StorageOptions(BaseModel):
    store: Annotated[Text | None, PATH, Flag("Where checkpoints are kept.", "PATH|URL")] = None

    key: Annotated[Location | None, PATH, AGENT_ONLY] = None
    heartbeat: Annotated[Duration, AGENT_ONLY] = 30.0

    @property
    def store_location(self) -> str:
        """An absolute path or a URL."""
        return self.store or str(xdg.state_folder() / "store")

    def storage_policy(self) -> StoragePolicy:
        return StoragePolicy()

    def storage_site(self) -> StorageSite:
        return StorageSite()

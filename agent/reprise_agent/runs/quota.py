"""How much one user may keep in a store.

The jobs' records say what they use, so every node finds the same figure and there is no counter to
go wrong. A file system's own quota is another matter: the store meets that as it writes.
"""

import contextlib
import time
from collections.abc import Callable
from typing import NamedTuple

from reprise_agent.history.catalog import Catalog
from reprise_proto.errors import Cause, RepriseError
from reprise_proto.units import format_size
from reprise_proto.v1.record_pb2 import JobRecord

_FEW_JOBS = 32
"""With more, a count is used again for a while, or launching an array would be quadratic."""
_REUSE_SECONDS = 60.0


class _Count(NamedTuple):
    used: int
    expires: float


class Quota:
    def __init__(self, most_bytes: int | None) -> None:
        self._most = most_bytes
        self._counts: dict[tuple[int, str], _Count] = {}

    def check(self, catalog: Callable[[], Catalog], owner: int, store: str) -> None:
        if self._most is not None and (used := self._used(catalog(), owner, store)) >= self._most:
            raise RepriseError(
                f"user {owner} has used up this site's quota of {format_size(self._most)} in the "
                f"store {store} (quota-bytes).",
                f"Their checkpoints take {format_size(used)}. `reprise ls` lists them, and "
                "`reprise rm NAME` removes a job's.",
                Cause.RESOURCE_EXHAUSTED,
            )

    def _used(self, catalog: Catalog, owner: int, store: str) -> int:
        now = time.monotonic()
        counts = {key: count for key, count in self._counts.copy().items() if count.expires > now}
        self._counts = counts
        if count := counts.get((owner, store)):
            return count.used
        used, names = 0, catalog.names()
        for name in names:
            with contextlib.suppress(RepriseError):  # `reprise ls` reports what cannot be read.
                history = catalog.open(name)
                if history and (record := history.read(lambda _: None)):
                    used += stored_bytes(record)
        if len(names) > _FEW_JOBS:
            self._counts[owner, store] = _Count(used, time.monotonic() + _REUSE_SECONDS)
        return used


def stored_bytes(record: JobRecord) -> int:
    """A checkpoint uses no packs but its own and those of the kept one before it."""
    kept = record.checkpoints
    return kept[-1].stored_bytes + sum(newer.written_bytes for newer in kept[:-1]) if kept else 0

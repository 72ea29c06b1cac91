"""The leases of one store, as one writer sees them.

A lease is an empty object in the store's root, and its name is its content, so that one listing
reads them all. The name is sealed with the root key: under a site no user can read or forge one,
and a shared directory's sticky bit keeps them from deleting another's.

Times are on a clock that the writers share. Each sets its own forward to the latest stamp that it
sees, so nodes' clocks need not agree, and a lease that is dead or replayed is simply too old.
"""

import base64
import contextlib
import os
import time
from collections.abc import Callable
from dataclasses import dataclass

from blake3 import blake3

from reprise_agent.store.protocol import Store
from reprise_proto.errors import RepriseError
from reprise_proto.v1.pacing_pb2 import Lease

_PREFIX = "lease."
_NONCE = 12
_SWEEP_AFTER = 60.0
_STRANGER_LIFETIME = 5.0


@dataclass(frozen=True)
class LeaseView:
    others: list[Lease]
    strangers: int
    """How many other keys have writers. Their leases can be neither read nor trusted."""
    doubtful: bool
    """Some leases are new to us but look expired. They may be of a node whose clock is behind."""


@dataclass(frozen=True)
class _Sighting:
    lease: Lease | None
    expires: float
    """On the local clock, which does not jump."""


class LeaseTable:
    """One thread at a time may use it. Methods raise what the store raises."""

    def __init__(
        self,
        store: Store,
        key: bytes,
        owner: int,
        *,
        clock: Callable[[], float] = time.monotonic,
        wall: Callable[[], float] = time.time,
    ) -> None:
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM  # Slow to load.

        self.id = int.from_bytes(os.urandom(8))
        self._store = store
        self._cipher = AESGCM(key)
        self._prefix = f"{_PREFIX}{blake3(key).hexdigest(4)}."
        self._owner = owner
        self._clock = clock
        self._offset = wall() - clock()
        self._seen: dict[str, _Sighting] | None = None
        self._own: list[str] = []
        self._litter: set[str] = set()

    def now(self) -> float:
        return self.shared(self._clock())

    def shared(self, local: float) -> float:
        """A time of the local clock on the shared one."""
        return local + self._offset

    def look(self) -> LeaseView:
        names = [name for name in self._store.list("") if name.startswith(_PREFIX)]
        known = self._seen or {}
        fresh = {name: self._opened(name) for name in names if name not in known}
        stamps = [lease.stamp - self._clock() for lease in fresh.values() if lease]
        self._offset = max([self._offset, *stamps])
        self._seen = {name: known.get(name) or self._sighted(name, fresh[name]) for name in names}

        newest: dict[int, Lease] = {}
        strangers, local = set(), self._clock()
        for name, sighting in self._seen.items():
            if sighting.expires < local:
                continue
            if (lease := sighting.lease) is None:
                strangers.add(name.split(".")[1])
            elif lease.id != self.id and lease.stamp >= newest.get(lease.id, lease).stamp:
                newest[lease.id] = lease
        doubtful = any(lease and self._seen[name].expires < local for name, lease in fresh.items())
        return LeaseView(list(newest.values()), len(strangers), doubtful)

    def publish(self, lease: Lease) -> None:
        """Fills in its id, owner and stamp. Look first, or the stamp may be too old."""
        lease.id, lease.owner, lease.stamp = self.id, self._owner, self.now()
        nonce = os.urandom(_NONCE)
        sealed = nonce + self._cipher.encrypt(nonce, lease.SerializeToString(), None)
        self._own.append(self._prefix + base64.urlsafe_b64encode(sealed).decode().rstrip("="))
        self._store.put(self._own[-1], [])
        self._delete_own(keep=1)

    def withdraw(self) -> None:
        """Never fails: a lease that stays expires. Also sweeps what the owner's dead nodes left."""
        with contextlib.suppress(RepriseError):
            self._delete_own(keep=0)
            while self._litter:
                self._store.delete(self._litter.pop())

    def _delete_own(self, keep: int) -> None:
        while len(self._own) > keep:
            self._store.delete(self._own[0])
            del self._own[0]

    def _opened(self, name: str) -> Lease | None:
        from cryptography.exceptions import InvalidTag

        if not name.startswith(self._prefix):
            return None
        try:
            sealed = base64.urlsafe_b64decode(name.removeprefix(self._prefix) + "==")
            return Lease.FromString(self._cipher.decrypt(sealed[:_NONCE], sealed[_NONCE:], None))
        except (ValueError, InvalidTag):
            return None

    def _sighted(self, name: str, lease: Lease | None) -> _Sighting:
        if lease is None:
            # A stranger's stamp cannot be read, so it is alive only when it is seen to appear.
            alive = self._seen is not None and not name.startswith(self._prefix)
            return _Sighting(None, self._clock() + (_STRANGER_LIFETIME if alive else -1))
        left = lease.stamp + lease.lifetime - self.now()
        if left < -_SWEEP_AFTER and lease.owner == self._owner:
            self._litter.add(name)
        return _Sighting(lease, self._clock() + left)

"""Which jobs belong to one batch script, and which allocation has come to each.

A job's folder has one `Pass` for the script's latest allocation. It is created only if absent, so
of two runs that race for a job, one gets it. Beside the jobs, a folder for each script names them.
"""

import hashlib
import re
from contextlib import suppress
from urllib.parse import unquote

from reprise_agent.history.history import PASSES
from reprise_agent.image.folder import JobFolder, job_prefix
from reprise_agent.store.protocol import Missing, Store
from reprise_proto.v1.record_pb2 import Pass

_ENTRY = re.compile(r"([0-9a-f]{24})-([0-9]{1,10})")
_LARGEST = 8 << 20


class PassIndex:
    def __init__(self, store: Store, owner: int) -> None:
        self._store = store
        self._owner = owner

    def names(self, identity: str) -> set[str]:
        """Only a hint: nothing authenticates them."""
        return set(map(unquote, self._store.list(self._folder(_key(identity)))))

    def latest(self, folder: JobFolder, identity: str) -> Pass | None:
        own = [attempt for key, attempt in self._entries(folder.name) if key == _key(identity)]
        if not own:
            return None
        with suppress(Missing):
            return folder.get(f"{PASSES}{_key(identity)}-{max(own)}", Pass, _LARGEST)
        return self.latest(folder, identity)  # A later one has just replaced it.

    def take(self, folder: JobFolder, seen: Pass) -> bool:
        """False if another run of this allocation has the job."""
        key = _key(seen.identity)
        self._store.put(self._pointer(key, folder.name), [b"\n"])
        if not folder.create(f"{PASSES}{key}-{seen.attempt}", seen):
            return False
        for other, attempt in self._entries(folder.name):
            if other != key:
                self._unlist(other, folder.name)
            if other != key or attempt < seen.attempt:
                folder.delete(f"{PASSES}{other}-{attempt}")
        return True

    def forget(self, name: str) -> None:
        for key, _ in self._entries(name):
            self._unlist(key, name)

    def _entries(self, name: str) -> list[tuple[str, int]]:
        found = map(_ENTRY.fullmatch, self._store.list(job_prefix(self._owner, name) + PASSES))
        return [(match[1], int(match[2])) for match in found if match]

    def _unlist(self, key: str, name: str) -> None:
        self._store.delete(self._pointer(key, name))
        self._store.delete(self._folder(key))

    def _folder(self, key: str) -> str:
        return f"{self._owner}/.script-{key}/"

    def _pointer(self, key: str, name: str) -> str:
        return self._folder(key) + job_prefix(self._owner, name).split("/")[1]


def _key(identity: str) -> str:
    return hashlib.blake2s(identity.encode(), digest_size=12).hexdigest()

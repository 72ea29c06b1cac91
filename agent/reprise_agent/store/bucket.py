"""A store in S3, Google Cloud Storage or Azure Blob Storage.

Every object is one request, never a multipart upload. A request can be repeated whole after any
failure, and a writer that is killed leaves no invisible parts to be billed for.
"""

import mmap
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import lru_cache
from typing import Any, Literal

import obstore
from obstore import exceptions
from obstore.store import ObjectStore, from_url

from reprise_agent.store.access import Access
from reprise_agent.store.protocol import Buffer, Missing, steps_of
from reprise_proto.errors import Cause, RepriseError

RETRY_SECONDS = 45
"""With the time-out of the last try, this stays below the time after which a store is stalled."""
_REQUEST_SECONDS = 70
_PAUSE_SECONDS = 0.1
_PIECE = 256 << 10
_CLIENT_KEYS = ("allow_http", "proxy_url", "root_certificate")


class BucketStore:
    def __init__(self, access: Access) -> None:
        self.location = access.url
        self._access = access
        try:
            self._client = _client(access)
        except (exceptions.BaseError, ValueError, TypeError) as error:
            raise access.refusal(self._reason(error)) from None

    def put(self, key: str, buffers: Iterable[Buffer]) -> None:
        # Grows without a copy, and is gone after. Each thread's heap would keep a bytearray's room.
        gathered = mmap.mmap(-1, 1, flags=mmap.MAP_PRIVATE)
        for buffer in buffers:
            gathered.resize(len(gathered) + len(buffer))
            gathered.write(buffer)
        body = memoryview(gathered)[: gathered.tell()]
        with self._explained("write", key):
            self._put(key, body, "overwrite")

    def create(self, key: str, data: bytes) -> bool:
        with self._explained("write", key), suppress(exceptions.AlreadyExistsError):
            self._put(key, data, "create")
            return True
        return False

    def _put(self, key: str, body: Buffer, mode: Literal["create", "overwrite"]) -> None:
        """obstore repeats neither a creation that may have arrived, nor every request that a server
        breaks off. Our callers can lose to their own first try, and must not fail for either.
        """
        patience = time.monotonic() + RETRY_SECONDS
        while True:
            try:
                obstore.put(self._client, key, body, mode=mode, use_multipart=False)
                return
            except exceptions.GenericError as error:
                if not _is_unreachable(error) or time.monotonic() > patience:
                    raise
            time.sleep(_PAUSE_SECONDS)

    def get(self, key: str, offset: int, into: memoryview) -> int:
        done = 0
        with self._explained("read", key):
            try:
                reply = obstore.get(
                    self._client, key, options={"range": (offset, offset + len(into))}
                )
            except exceptions.GenericError as error:
                # Every service has its own way to refuse a range that starts past the end.
                if _is_unreachable(error) or obstore.head(self._client, key)["size"] > offset:
                    raise
                return 0
            for piece in reply.stream(_PIECE):
                into[done : done + len(piece)] = memoryview(piece)
                done += len(piece)
        return done

    def list(self, folder: str) -> list[str]:
        with self._explained("list", folder):
            found = obstore.list_with_delimiter(self._client, folder or None)
        files = [entry["path"].rpartition("/")[2] for entry in found["objects"]]
        return sorted(files + [f"{path.rpartition('/')[2]}/" for path in found["common_prefixes"]])

    def delete(self, key: str) -> None:
        if not key.endswith("/"):
            with suppress(Missing), self._explained("delete", key):
                obstore.delete(self._client, key)

    @contextmanager
    def _explained(self, action: str, key: str) -> Iterator[None]:
        steps_of(key)
        try:
            yield
        except (exceptions.BaseError, FileNotFoundError) as error:
            absent = isinstance(error, FileNotFoundError | exceptions.NotFoundError)
            if absent and action in ("read", "delete"):
                raise Missing(f"{self.location}/{key} is missing.", cause=Cause.NOT_FOUND) from None
            denied = re.search(r"\b(401 Unauthorized|403 Forbidden)", str(error))
            raise RepriseError(
                f"cannot {action} {key or 'the users'} in the store {self.location}: "
                f"{self._reason(error)}.",
                f"Check the {'credentials' if denied else 'service, and the bucket'} "
                f"that {self._access.file} names.",
                Cause.PERMISSION_DENIED if denied else Cause.UNAVAILABLE,
            ) from None

    def _reason(self, error: Exception) -> str:
        """A site's users see this, and a query or the server's reply can hold its credentials."""
        text = re.sub(r"\?\S+", "", str(error).partition("\n")[0])
        code = re.search(r"<Code>(\w+)</Code>", str(error))
        text = text.partition("<")[0] + (code[1] if code else "")
        for secret in self._access.secrets:
            text = text.replace(secret, "...")
        return text.rstrip(":. ")


def _is_unreachable(error: Exception) -> bool:
    return "error sending request" in str(error)


@lru_cache(16)
def _client(access: Access) -> ObjectStore:
    config: Any = dict(access.settings)
    options: Any = {key: config.pop(key) for key in _CLIENT_KEYS if key in config}
    options["timeout"] = timedelta(seconds=_REQUEST_SECONDS)
    retries: Any = {
        "max_retries": 100,
        "retry_timeout": timedelta(seconds=RETRY_SECONDS),
        "backoff": {"max_backoff": timedelta(seconds=2)},
    }
    return from_url(access.url, config=config, client_options=options, retry_config=retries)

"""A store in S3, Google Cloud Storage or Azure Blob Storage.

Every object is one request, never a multipart upload. A request can be repeated whole after any
failure, and a writer that is killed leaves no invisible parts to be billed for.
"""

import mmap
import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import lru_cache
from typing import Any, TypeVar

import obstore
from obstore import exceptions
from obstore.store import ObjectStore, from_url

from reprise_agent.store.access import Access
from reprise_agent.store.protocol import Buffer, Missing, steps_of
from reprise_proto.errors import Cause, RepriseError

RETRY_SECONDS = 45
"""With the time-out of the last try, this stays below the time after which a store is stalled."""
FIRST_TRY_SECONDS = 10.0
_PAUSE_SECONDS = 0.1
_PIECE = 256 << 10
_CLIENT_KEYS = ("allow_http", "proxy_url", "root_certificate")
_PASSING = re.compile(
    r"error sending request|timed out|error decoding response body|body error|<Code>RequestTimeout<"
    r"|status code: (408|429|5[0-9][0-9])"
)
T = TypeVar("T")


class _Conflict(Exception):
    """Nobody has created the object."""


class BucketStore:
    def __init__(self, access: Access) -> None:
        self.location = access.url
        self._access = access
        try:
            _client(access, FIRST_TRY_SECONDS)
        except (exceptions.BaseError, ValueError, TypeError) as error:
            raise access.refusal(self._reason(error)) from None

    def put(self, key: str, buffers: Iterable[Buffer]) -> None:
        # Grows without a copy, and is gone after. Each thread's heap would keep a bytearray's room.
        gathered = mmap.mmap(-1, 1, flags=mmap.MAP_PRIVATE)
        for buffer in buffers:
            gathered.resize(len(gathered) + len(buffer))
            gathered.write(buffer)
        body = memoryview(gathered)[: gathered.tell()]
        self._request("write", key, lambda it: obstore.put(it, key, body, use_multipart=False))

    def create(self, key: str, data: bytes) -> bool:
        def once(client: ObjectStore) -> bool:
            try:
                obstore.put(client, key, data, mode="create", use_multipart=False)
            except exceptions.AlreadyExistsError as error:
                # S3's "try again" to racing writers is reported so too, and all may get it.
                try:
                    obstore.head(client, key)
                except (FileNotFoundError, exceptions.NotFoundError):
                    raise _Conflict(str(error)) from None
                return False
            return True

        return self._request("write", key, once)

    def get(self, key: str, offset: int, into: memoryview) -> int:
        def once(client: ObjectStore) -> int:
            try:
                reply = obstore.get(client, key, options={"range": (offset, offset + len(into))})
            except exceptions.GenericError as error:
                # Every service has its own way to refuse a range that starts past the end.
                if _is_passing(error) or obstore.head(client, key)["size"] > offset:
                    raise
                return 0
            done = 0
            for piece in reply.stream(_PIECE):
                into[done : done + len(piece)] = memoryview(piece)
                done += len(piece)
            return done

        return self._request("read", key, once)

    def list(self, folder: str) -> list[str]:
        found = self._request(
            "list", folder, lambda client: obstore.list_with_delimiter(client, folder or None)
        )
        files = [entry["path"].rpartition("/")[2] for entry in found["objects"]]
        return sorted(files + [f"{path.rpartition('/')[2]}/" for path in found["common_prefixes"]])

    def delete(self, key: str) -> None:
        if not key.endswith("/"):
            with suppress(Missing):
                self._request("delete", key, lambda client: obstore.delete(client, key))

    def _request(self, action: str, key: str, once: Callable[[ObjectStore], T]) -> T:
        """obstore repeats neither a creation that may have arrived, nor every request that a server
        breaks off. Our callers can lose to their own first try, and must not fail for either.

        The first time-out is short, since one stalled request must not outlast a grace period. Each
        that passes doubles the next, since the link may only be slow.
        """
        patience, seconds = time.monotonic() + RETRY_SECONDS, FIRST_TRY_SECONDS
        with self._explained(action, key):
            while True:
                began = time.monotonic()
                try:
                    return once(_client(self._access, seconds))
                except (exceptions.GenericError, _Conflict) as error:
                    if not _is_passing(error) or time.monotonic() > patience:
                        raise
                seconds *= 2 if time.monotonic() - began >= seconds else 1
                time.sleep(_PAUSE_SECONDS)

    @contextmanager
    def _explained(self, action: str, key: str) -> Iterator[None]:
        steps_of(key)
        try:
            yield
        except (exceptions.BaseError, FileNotFoundError, _Conflict) as error:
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


def _is_passing(error: Exception) -> bool:
    return isinstance(error, _Conflict) or bool(_PASSING.search(str(error)))


@lru_cache(64)
def _client(access: Access, seconds: float) -> ObjectStore:
    config: Any = dict(access.settings)
    options: Any = {key: config.pop(key) for key in _CLIENT_KEYS if key in config}
    options["timeout"] = timedelta(seconds=seconds)
    retries: Any = {
        "max_retries": 100,
        "retry_timeout": timedelta(seconds=seconds / 2),
        "backoff": {"max_backoff": timedelta(seconds=2)},
    }
    return from_url(access.url, config=config, client_options=options, retry_config=retries)

"""The buckets that an agent may use, and the credentials for each.

Left without credentials, every cloud's client asks its metadata service for some. So a bucket that
has none is refused here, unless its entry asks for just that.
"""

import io
import re
import tomllib
from dataclasses import dataclass, field
from pathlib import Path

from reprise_agent.store.private import read_private
from reprise_proto.errors import Cause, RepriseError

CREDENTIALS: dict[str, list[tuple[str, ...]]] = {
    "s3": [("access_key_id", "secret_access_key")],
    "gs": [("service_account",), ("service_account_key",)],
    "az": [("account_key",), ("sas_key",), ("client_id", "client_secret", "tenant_id")],
}
"""For each kind of bucket, the sets of keys that are enough."""

_AMBIENT = "ambient_credentials"
_SECRET_WORDS = ("key", "secret", "token", "proxy")
_SENT_AS_IT_IS = ("access_key_id", "secret_access_key", "session_token", "region", "account_name")
_WORD = re.compile(r"[!-~]+")
_ENDPOINT = re.compile(r"https?://([\w.-]+|\[[0-9A-Fa-f:.]+\])(:[0-9]{1,5})?(/[\w./~%-]*)?")


@dataclass(frozen=True)
class Access:
    url: str
    file: Path
    settings: tuple[tuple[str, str | bool], ...] = field(default=(), repr=False)

    @property
    def secrets(self) -> list[str]:
        return [
            value
            for key, value in self.settings
            if isinstance(value, str) and any(word in key for word in _SECRET_WORDS)
        ]

    def refusal(self, why: str, cure: str = "Correct it.") -> RepriseError:
        what = f"the entry for {self.url} in {self.file} cannot be used: {why}."
        return RepriseError(what, cure, Cause.INVALID_ARGUMENT)


def buckets_beside(key_file: Path) -> Path:
    return key_file.with_name("buckets.toml")


def access_to(url: str, file: Path) -> Access:
    """The URL must be listed as it is. One below it could lie in another user's folder."""
    url, entries = url.rstrip("/"), _entries(file)
    if url not in entries:
        listed = f"Choose one of {', '.join(entries)}, or have" if entries else "Have"
        raise RepriseError(
            f"the store {url} is not listed in {file}.",
            f'{listed} a table ["{url}"] with its credentials added there.',
            Cause.PERMISSION_DENIED,
        )
    settings, bare = entries[url], Access(url, file)
    for key, value in settings.items():
        if flaw := _flaw(key, value):
            raise bare.refusal(f"{key} {flaw}")
    if str(settings.get("endpoint")).startswith("http://") and not settings.get("allow_http"):
        raise bare.refusal("its endpoint is not encrypted", "Use https://, or allow_http = true.")
    choices = CREDENTIALS[url.partition(":")[0]]
    ambient = settings.pop(_AMBIENT, False) is True
    if not ambient and not any(settings.keys() >= set(keys) for keys in choices):
        named = ", or ".join(" and ".join(keys) for keys in choices)
        cure = f"Give it {named}. To ask the cloud's metadata service, set {_AMBIENT} = true."
        raise bare.refusal(f"it has no credentials among its keys ({', '.join(settings)})", cure)
    return Access(url, file, tuple(settings.items()))


def _flaw(key: str, value: object) -> str | None:
    """obstore checks few values, and panics at a request that it cannot spell."""
    if isinstance(value, bool):
        return None
    if not isinstance(value, str) or not value.strip():
        return "must be true, false, or text in quotes that is not empty"
    if key in _SENT_AS_IT_IS and not _WORD.fullmatch(value):
        return "has a space, a line break or a character that is not ASCII"
    if key == "endpoint" and not _ENDPOINT.fullmatch(value):
        return "must be an address such as https://s3.example:9000"
    return None


def _entries(file: Path) -> dict[str, dict[str, str | bool]]:
    try:
        data = io.BytesIO(read_private(file, "the list of buckets"))
        tables = tomllib.loads(io.TextIOWrapper(data, "utf-8-sig").read())
    except FileNotFoundError:
        return {}
    except ValueError as error:  # Its lines are secret, so none is quoted.
        where = str(error).rpartition(" (")[2].rstrip(")") if "(at " in str(error) else "in UTF-8"
        raise RepriseError(
            f"{file} is not valid TOML ({where}).",
            'Write a table for each bucket, named in quotes: ["s3://bucket/prefix"]',
            Cause.INVALID_ARGUMENT,
        ) from None
    for name, table in tables.items():
        if not isinstance(table, dict):
            raise RepriseError(
                f"{file} has the key {name} outside any table.",
                'Put it below a heading such as ["s3://bucket/prefix"].',
                Cause.INVALID_ARGUMENT,
            )
    return {url.rstrip("/"): table for url, table in tables.items()}

"""Telling a bucket's address from a path, for those who may not touch a store too."""

import re

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://")
_MISTYPED_URL = re.compile(r"\s*(s3a?|gc?s|az|azure|abfss?)(:|;?//)", re.IGNORECASE)


def scheme_of(location: str) -> str | None:
    url = _URL.match(location)
    return url[1] if url else None


def is_bucket(location: str) -> bool:
    return scheme_of(location) is not None


def is_mistyped_bucket(location: str) -> bool:
    """As a path it would be valid, and the checkpoints would end up in a local folder."""
    return not is_bucket(location) and bool(_MISTYPED_URL.match(location))

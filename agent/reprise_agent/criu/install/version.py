"""Which versions of CRIU can work on which kernels."""

import os
import re
import subprocess
from collections.abc import Sequence
from typing import NamedTuple

from reprise_proto.errors import RepriseError

Version = tuple[int, ...]


class _Floor(NamedTuple):
    from_kernel: Version
    criu: Version
    reason: str


_FLOORS = (
    _Floor((6, 16), (4, 2), "older ones cannot dump a TCP socket on Linux 6.16 and later"),
    _Floor((), (3, 19), "older ones lack options that Reprise uses, and fail on CPUs with AMX"),
)


def parse_version(text: str) -> Version:
    """The first dotted number in the text, or ()."""
    match = re.search(r"[0-9]{1,9}(?:\.[0-9]{1,9})+", text)
    return tuple(map(int, match[0].split("."))) if match else ()


def format_version(version: Version) -> str:
    return ".".join(map(str, version))


def series(version: Version) -> str:
    """Releases within one restore each other's images."""
    return format_version(version[:2])


def require_series(version: Version, pinned: str | None) -> None:
    """A node with a newer one would write checkpoints that the rest of its site refuses."""
    if pinned not in (None, series(version)):
        raise RepriseError(
            f"this is CRIU {format_version(version)}, and the site's criu-version is {pinned}.",
            "Run `reprise setup --export FILE` on a node that has the site's, and `reprise setup "
            "--from FILE` here. To move the whole site on, change criu-version first.",
        )


def ask_version(command: Sequence[str]) -> Version:
    """What the program says of itself, or () if it does not run."""
    try:
        answer = subprocess.run(
            [*command, "--no-default-config", "--version"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env={},
            timeout=20,
        )
    except (OSError, subprocess.TimeoutExpired):
        return ()
    return parse_version(answer.stdout.decode(errors="replace"))


def why_too_old(criu: Version, kernel: Version | None = None) -> str | None:
    kernel = kernel or parse_version(os.uname().release)
    for floor in _FLOORS:
        if kernel >= floor.from_kernel and criu < floor.criu:
            return f"{format_version(floor.criu)} or later is needed: {floor.reason}"
    return None

"""Finding the CRIU to use. Cheap: it dumps nothing and never downloads."""

import os
import sys
from pathlib import Path

from reprise_agent.criu.install.prefix import installed
from reprise_agent.criu.install.version import ask_version, format_version, why_too_old
from reprise_agent.criu.program import Criu
from reprise_core import xdg
from reprise_proto.errors import RepriseError

MACHINE_PREFIX = Path("/opt/reprise/criu")
BUNDLE_PREFIX = Path(sys.executable).parent.parent / "criu"

# Not PATH: that is the caller's to set, and CRIU runs with capabilities.
_SYSTEM_FOLDERS = ("/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin")


def find_criu(prefix: Path | None = None) -> Criu:
    """The first new enough: the given, user's, machine's or bundle's prefix, else the system's."""
    prefixes = [*([prefix.absolute()] if prefix else []), default_prefix(), MACHINE_PREFIX]
    for folder in (*prefixes, BUNDLE_PREFIX):
        if (criu := installed(folder)) and not why_too_old(criu.version):
            return criu
    cure = "Run `reprise setup`; on a node without a network or apt, `reprise setup --from FILE`."
    criu = system_criu()
    if criu is None:
        places = ", ".join(dict.fromkeys(map(str, prefixes)))
        raise RepriseError(f"there is no usable CRIU in {places} or the system's folders.", cure)
    if reason := why_too_old(criu.version):
        raise RepriseError(f"{criu.home} is CRIU {format_version(criu.version)}; {reason}.", cure)
    return criu


def default_prefix() -> Path:
    """Where `reprise setup` puts CRIU for this user."""
    return MACHINE_PREFIX if os.geteuid() == 0 else xdg.data_folder() / "criu"


def system_criu() -> Criu | None:
    for folder in _SYSTEM_FOLDERS:
        path = Path(folder, "criu")
        if _is_binary(path) and (version := ask_version([str(path)])):
            return Criu((str(path),), path, version)
    return None


def _is_binary(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(4) == b"\x7fELF"
    except OSError:
        return False

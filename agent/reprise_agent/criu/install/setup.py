"""`reprise setup`: see to it that `find_criu` gives a CRIU that works on this node."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from reprise_agent.criu.install import archive, debian, locate
from reprise_agent.criu.install.build import EGRESS, LIBRARIES, Manifest
from reprise_agent.criu.install.prefix import current_build, is_intact, new_build
from reprise_agent.criu.install.trial import NoTrial, prove
from reprise_agent.criu.install.version import (
    ask_version,
    format_version,
    require_series,
    why_too_old,
)
from reprise_agent.criu.program import Criu
from reprise_core.settings import Settings
from reprise_proto.errors import Cause, RepriseError

Say = Callable[[str], None]
Action = Literal["kept", "downloaded", "imported"]


@dataclass(frozen=True)
class Outcome:
    criu: Criu
    action: Action
    proven: bool
    """False where no trial can be staged, as while a container image is being built."""


def set_up(settings: Settings, say: Say) -> Outcome:
    if settings.source and settings.export:
        raise RepriseError(
            "--export and --from cannot be used together.",
            "Export on a machine with a network, then use --from on the others.",
            Cause.INVALID_ARGUMENT,
        )
    prefix = settings.prefix or locate.default_prefix()
    if settings.source:
        outcome = _import(Path(os.path.expanduser(settings.source)), settings, prefix, say)
    else:
        outcome = _keep(settings, say) or _download(settings, prefix, say)
        if (
            outcome.criu.home == prefix
            and not (current_build(prefix) / LIBRARIES / EGRESS).exists()
        ):
            try:
                outcome = _download(settings, prefix, say)
            except RepriseError as error:
                say(f"only jobs on several nodes need the {EGRESS} that is missing: {error.what}")
    if settings.export:
        archive.pack(current_build(outcome.criu.home), settings.export)
    return outcome


def _keep(settings: Settings, say: Say) -> Outcome | None:
    """The CRIU that jobs would get now, if it will do."""
    try:
        criu = locate.find_criu(settings.prefix)
        require_series(criu.version, settings.criu_version)
    except RepriseError as error:
        say(error.what)
        return None
    private = criu.home.is_dir()
    if private and settings.prefix not in (None, criu.home):
        return None  # Whoever names a prefix does not mean another one.
    if private and not is_intact(criu.home):
        say(f"the CRIU in {criu.home} is damaged")
        return None
    if settings.export and not private:
        return None  # The system's depends on the system's libraries, so it cannot travel.
    try:
        proven = _try(criu, say)
    except RepriseError as error:
        say(error.what)
        return None
    return Outcome(criu, "kept", proven) if proven or private else None


def _download(settings: Settings, prefix: Path, say: Say) -> Outcome:
    with new_build(prefix) as build:
        debian.fetch(build, settings.mirror, say)
        return _accept(build, settings, prefix, "downloaded", say)


def _import(file: Path, settings: Settings, prefix: Path, say: Say) -> Outcome:
    manifest, present = archive.read_manifest(file), current_build(prefix)
    if is_intact(prefix) and Manifest.read(present) == manifest:
        return _accept(present, settings, prefix, "kept", say)
    with new_build(prefix) as build:
        archive.unpack(file, build)
        return _accept(build, settings, prefix, "imported", say)


def _accept(build: Path, settings: Settings, prefix: Path, action: Action, say: Say) -> Outcome:
    criu = Manifest.read(build).criu(build.resolve(), prefix)
    if not ask_version(criu.command):
        raise RepriseError(
            f"CRIU does not start from {prefix}.",
            "If that file system is mounted noexec, choose another with --prefix.",
        )
    if reason := why_too_old(criu.version):
        raise RepriseError(
            f"CRIU {format_version(criu.version)} is too old; {reason}.",
            "Use an up-to-date mirror or export.",
        )
    require_series(criu.version, settings.criu_version)
    try:
        return Outcome(criu, action, _try(criu, say))
    except RepriseError as error:
        cure = "Nothing was changed. `reprise doctor` shows what this node lacks."
        raise RepriseError(error.what, cure) from None


def _try(criu: Criu, say: Say) -> bool:
    say(f"trying a dump and a restore with CRIU {format_version(criu.version)}")
    try:
        prove(criu)
    except NoTrial as error:
        say(str(error))
        return False
    return True

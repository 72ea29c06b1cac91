"""The folder that holds private builds of CRIU, and the link that says which one counts.

A folder cannot be replaced atomically on NFS, but a link can. A superseded build stays where it
is, because a running agent may still be starting it.
"""

import os
import platform
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from reprise_agent.criu.install.build import LICENSES, MANIFEST, Manifest
from reprise_agent.criu.program import Criu
from reprise_proto.errors import RepriseError


def current_build(prefix: Path) -> Path:
    return Path(os.path.realpath(_link(prefix)))


def installed(prefix: Path) -> Criu | None:
    """The prefix's CRIU, going by its manifest alone."""
    build = current_build(prefix)
    try:
        return Manifest.read(build).criu(build, prefix)
    except (OSError, ValueError):
        return None


def is_intact(prefix: Path) -> bool:
    build = current_build(prefix)
    try:
        return not Manifest.read(build).damaged_files(build)
    except (OSError, ValueError):
        return False


def closed_to_others(path: Path) -> Path | None:
    """What keeps other users from running or entering `path`. CRIU runs as each job's user."""
    steps = (*reversed(path.parents), path)
    return next((step for step in steps if not step.stat().st_mode & stat.S_IXOTH), None)


@contextmanager
def new_build(prefix: Path) -> Iterator[Path]:
    """An empty folder, which becomes the current build if the block succeeds."""
    if set(str(prefix)) & set(":;$"):
        raise RepriseError(
            f"the dynamic loader cannot search {prefix}, whose name has one of : ; $ in it.",
            "Choose another folder with --prefix.",
        )
    try:
        _make_readable_folder(prefix)
        build = Path(tempfile.mkdtemp(prefix="build-", dir=prefix))
        try:
            yield build
            _publish(build, _link(prefix))
        finally:
            if current_build(prefix) != build.resolve():
                shutil.rmtree(build, ignore_errors=True)
    except OSError as error:
        raise RepriseError(
            f"cannot put CRIU in {prefix}: {error}.",
            "Make room or get the right to write there, or choose another folder with --prefix.",
        ) from None


def _link(prefix: Path) -> Path:
    # Nodes of different architectures often share a home folder.
    return prefix / f"current-{platform.machine()}"


def _make_readable_folder(folder: Path) -> None:
    missing = [path for path in (folder, *folder.parents) if not path.exists()]
    for path in reversed(missing):
        path.mkdir(exist_ok=True)
        path.chmod(0o755)
    # A folder that holds anything is somebody's own, and keeps its permissions.
    status = folder.stat()
    if status.st_uid == os.geteuid() and not any(folder.iterdir()):
        folder.chmod(status.st_mode | 0o055)


def _publish(build: Path, link: Path) -> None:
    for path in (*build.rglob("*"), build):
        is_text = path.name == MANIFEST or path.parent.name == LICENSES
        path.chmod(0o644 if is_text else 0o755)
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    pending = build / link.name
    pending.symlink_to(build.name)
    pending.replace(link)

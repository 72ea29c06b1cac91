"""The folder from which one CRIU works: its stream socket, its cache, its hook and its plugins.

CRIU reaches it through a descriptor. So no other process of the job's user can connect to the
stream socket, or leave a file there.
"""

import os
import shutil
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from reprise_agent.criu.features import CACHE_NAME
from reprise_agent.criu.plugins import FOLDER as _PLUGINS
from reprise_agent.criu.program import CAPABILITIES, SYS_CHROOT
from reprise_agent.linux.credentials import User
from reprise_core.linux import syscalls
from reprise_core.linux.native import NATIVE

_CONFINEMENT = Path(__file__).with_name("confinement.so")


@dataclass(frozen=True)
class Contents:
    features: bytes
    with_plugins: bool
    listener: socket.socket
    socket_name: str


@dataclass(frozen=True)
class Workdir:
    """The paths are CRIU's."""

    handle: int
    folder: str
    hook: str
    plugins: str
    environment: dict[str, str]
    capabilities: tuple[int, ...]


@contextmanager
def on_node(parent: Path, contents: Contents) -> Iterator[Workdir]:
    """`parent` is a folder that only the agent can enter."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory(dir=parent)), "images")
        folder.mkdir()
        stack.callback(os.close, handle := os.open(folder, os.O_RDONLY | os.O_DIRECTORY))
        inside = _furnish(handle, contents)
        plugins = _PLUGINS if contents.with_plugins else inside / "plugins"
        yield Workdir(handle, str(inside), str(NATIVE), str(plugins), {}, CAPABILITIES)


@contextmanager
def detached(user: User, contents: Contents) -> Iterator[Workdir]:
    """For a container. No path there can be trusted, and its root could follow a descriptor out
    to the agent's files. So all that CRIU needs is on a file system that is mounted nowhere.
    """
    with syscalls.detached_tmpfs() as (handle, seal):
        folder = _furnish(handle, contents)
        shutil.copy(NATIVE, folder / "hook")
        for plugin in _PLUGINS.glob("*.so") if contents.with_plugins else ():
            shutil.copy(plugin, folder / "plugins")
        seal()
        kept = user.capabilities | sum(1 << number for number in CAPABILITIES)
        environment = {
            "LD_AUDIT": str(_CONFINEMENT),
            "REPRISE_FOLDER": str(handle),
            "REPRISE_CAPABILITIES": str(kept),
        }
        here = "/proc/self/cwd"  # The hook inherits no descriptor.
        loading = (*CAPABILITIES, SYS_CHROOT)
        yield Workdir(handle, here, f"{here}/hook", f"{here}/plugins", environment, loading)


def _furnish(handle: int, contents: Contents) -> Path:
    folder = Path(f"/proc/self/fd/{handle}")
    (folder / "plugins").mkdir()
    for made in (folder, folder / "plugins"):
        made.chmod(0o755)
    if contents.features:
        (folder / CACHE_NAME).write_bytes(contents.features)
        (folder / CACHE_NAME).chmod(0o644)
    contents.listener.bind(str(folder / contents.socket_name))
    (folder / contents.socket_name).chmod(0o666)
    return folder

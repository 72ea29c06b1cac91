"""The paths behind inotify watches, of which the kernel tells only the inodes.

CRIU would need a right that opens any file to learn them. What programs watch is nearly always a
file that they have open, its folder or their own, so those are offered to it.
"""

import contextlib
import os
import re
from pathlib import Path

from reprise_core.linux import processes

_WATCH = re.compile(r"^inotify wd:\w+ ino:(\w+) sdev:(\w+)", re.MULTILINE)
_MINOR_BITS = 20


def watched(pid: int) -> list[str | None]:
    """None for each whose path was not found."""
    descriptors, inodes = processes.descriptors(pid), set()
    for fd in (fd for fd, name in descriptors.items() if name == "anon_inode:inotify"):
        with contextlib.suppress(OSError):
            for inode, device in _WATCH.findall(Path(f"/proc/{pid}/fdinfo/{fd}").read_text()):
                inodes.add((os.makedev(*divmod(int(device, 16), 1 << _MINOR_BITS)), int(inode, 16)))
    if not inodes:
        return []
    files = [name for name in descriptors.values() if name.startswith("/")]
    paths = {}
    for path in {*files, *map(os.path.dirname, files), os.fsdecode(processes.command(pid)[0])}:
        with contextlib.suppress(OSError):
            status = os.lstat(f"/proc/{pid}/root{path}")
            paths[status.st_dev, status.st_ino] = path
    return [paths.get(inode) for inode in inodes]


def dump_arguments(pids: list[int]) -> list[str]:
    """The deepest first, since CRIU searches a folder that it is offered."""
    paths = {path for pid in pids for path in watched(pid) if path}
    return [f"--irmap-scan-path={path}" for path in sorted(paths, key=len, reverse=True)]

"""Seeing what another node has just done to a file.

For up to a minute, an NFS client answers from what it last heard of a file, and takes a name for
missing until it hears that its folder has changed. A job can move sooner than that.
"""

import os

from reprise_core.linux import syscalls


class Revalidator:
    """Asks the file server once about each path, and first about the folders above it."""

    def __init__(self, root: int = syscalls.HERE) -> None:
        self._root = root
        self._fresh: set[bytes] = set()

    def revalidate(self, path: bytes) -> None:
        stale = []
        while path not in self._fresh:
            self._fresh.add(path)
            stale.append(path)
            # With a slash at its end, a link to a folder is followed.
            path = os.path.join(os.path.dirname(path.rstrip(b"/")), b"")
        for each in reversed(stale):
            syscalls.revalidate(self._root, each)

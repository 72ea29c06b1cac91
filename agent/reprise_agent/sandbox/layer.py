"""What a job has changed in its container's own file system, which ends with the container.

The runtime keeps those changes in an overlay's upper folder. Only names are taken from there: the
files are read, and put back, through the job's view and with its rights.
"""

import contextlib
import os
import stat
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass
from pathlib import Path

from reprise_agent.files.copies import Pieces, write_pieces
from reprise_agent.files.places import inside
from reprise_agent.files.skew import Skew
from reprise_agent.files.view import View
from reprise_core.linux.mounts import mounts
from reprise_proto.errors import RepriseError
from reprise_proto.v1.process_pb2 import SavedFile

_NODE = b"/proc/1/root"
_UPPER = "upperdir="


@dataclass(frozen=True)
class Layer:
    upper: bytes
    mounted: frozenset[bytes]

    @classmethod
    def of(cls, pid: int) -> "Layer | None":
        """None if the container cannot write to its root."""
        mounted = mounts(process=pid)
        root = next(mount for mount in mounted if mount.point == Path("/"))
        if os.statvfs(f"/proc/{pid}/root").f_flag & os.ST_RDONLY:
            return None
        named = (option for option in root.options if option.startswith(_UPPER))
        upper = _NODE + os.fsencode(next(named, "").removeprefix(_UPPER))
        if upper == _NODE or not os.path.isdir(upper):
            raise RepriseError(
                f"what the job writes to its container's root ({root.kind}) cannot be found.",
                "Set readOnlyRootFilesystem, and give it an emptyDir to write to.",
            )
        return cls(upper, frozenset(bytes(mount.point) for mount in mounted) - {b"/"})

    def changes(self, since_ns: int, known: Container[bytes]) -> tuple[set[bytes], list[bytes]]:
        """The paths that the job wrote, and those at which the image's contents are gone.

        What is older than `since_ns`, and not `known`, is the runtime's.
        """
        written, removed = set(), []
        for folder, folders, files, fd in os.fwalk(self.upper):
            for name in (*folders, *files):
                path = os.path.join(folder.removeprefix(self.upper) or b"/", name)
                with contextlib.suppress(FileNotFoundError):  # `kubectl exec` is not frozen.
                    status = os.lstat(name, dir_fd=fd)
                    if stat.S_ISCHR(status.st_mode) and not status.st_rdev:
                        removed.append(path)
                    elif path not in self.mounted and (
                        Skew().may_be_after(status.st_ctime_ns, since_ns) or path in known
                    ):
                        written.add(path)
                        removed += [path] if _is_opaque(fd, name) else []
        return written, sorted(removed)

    def repeat(
        self,
        view: View,
        removed: Iterable[bytes],
        files: Iterable[SavedFile],
        read: Callable[[SavedFile], Pieces],
    ) -> None:
        """Does to the image's own files what the job had done. They are nobody's data, so unlike
        a rollback this keeps no copy. What it cannot do is left for the rollback to report.
        """
        for path in removed:
            with contextlib.suppress(OSError):
                if self._is_the_images(view, path):
                    view.remove_tree(path)
        for file in files:
            with contextlib.suppress(OSError):
                if file.local and self._is_the_images(view, file.path):
                    _replace(view, file, read)

    def _is_the_images(self, view: View, path: bytes) -> bool:
        mounted = inside(path, self.mounted)
        return not mounted and not os.path.lexists(self.upper + path) and bool(view.status(path))


def _is_opaque(folder: int, name: bytes) -> bool:
    """A folder that was made anew, and shows nothing of the image's."""
    try:
        path = b"/proc/self/fd/%d/%s" % (folder, name)
        return os.getxattr(path, "trusted.overlay.opaque", follow_symlinks=False) == b"y"
    except OSError:
        return False


def _replace(view: View, file: SavedFile, read: Callable[[SavedFile], Pieces]) -> None:
    status = view.status(file.path)
    if status and stat.S_ISREG(status.st_mode) and stat.S_ISREG(file.mode):
        # In place, since the job may be allowed to write to the file and not to its folder.
        with view.opened(file.path, os.O_WRONLY | os.O_TRUNC) as fd:
            write_pieces(view, fd, read(file), file.size)
            view.do(os.fchmod, fd, stat.S_IMODE(file.mode))
            view.do(os.utime, fd, ns=(file.mtime_ns, file.mtime_ns))
    elif status and not (stat.S_ISDIR(status.st_mode) and stat.S_ISDIR(file.mode)):
        view.remove_tree(file.path)

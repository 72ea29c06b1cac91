"""The files of a job's containers. One that is bound from the node is known by its path there.

The image's own are made again with the container. What is left is in folders that Apptainer made in
memory, as with --contain, and travels as the job's scratch does.
"""

import contextlib
import glob
import os
import stat
from collections.abc import Iterable, Sequence
from dataclasses import replace

from reprise_agent.files.places import Places, inside
from reprise_agent.linux import network
from reprise_core.linux import processes
from reprise_core.linux.mounts import Mount, mounts
from reprise_proto.v1.apptainer_pb2 import JobContainer, JobContainers
from reprise_proto.v1.criu_pb2 import File, Unix

STREAM = "reprise-containers"


class Binds:
    def __init__(self, roots: Sequence[bytes], pid: int) -> None:
        """`pid` is in the namespace in which they are mounted, and in none of them."""
        self.roots = roots
        self.sources: dict[bytes, bytes] = {}
        """By each mount's place, the deepest first. Empty for one that the node does not have."""
        self.scratch: list[bytes] = []
        everything = mounts(process=pid) if roots else []
        folder = [os.path.dirname(os.path.dirname(root)) for root in roots[:1]]
        of_node = [mount for mount in everything if not inside(bytes(mount.point), folder)]
        for mount in sorted(everything, key=lambda mount: -len(mount.point.parts)):
            point = bytes(mount.point)
            if inside(point, roots) and point not in self.sources:
                self.sources[point] = source = _source(mount, of_node)
                is_folder = not source and os.path.isdir(b"/proc/%d/root%s" % (pid, point))
                is_memory = is_folder and mount.kind == "tmpfs" and mount.writable
                if is_memory and point not in (root + b"/dev" for root in roots):
                    self.scratch.append(point)

    def on_node(self, path: bytes) -> bytes:
        for point, source in self.sources.items():
            if inside(path, [point]):
                return os.path.normpath(source + path[len(point) :]) if source else path
        return path

    def is_made_again(self, path: bytes) -> bool:
        return inside(path, self.roots) and not inside(path, self.scratch)

    def added_to(self, places: Places) -> Places:
        if not self.roots:
            return places
        bound = (point for point, source in self.sources.items() if source)
        within = [glob.escape(point) for point in bound if inside(point, self.scratch)]
        return replace(
            places, own=places.own | {*self.scratch}, excluded=(*places.excluded, *within)
        )

    def __bytes__(self) -> bytes:
        """For native/undo/containers.c."""
        return b"".join(b"%s\0%s\0" % pair for pair in self.sources.items())


def name_on_node(
    containers: list[JobContainer], binds: Binds, pids: list[int], files: Iterable[File]
) -> JobContainers:
    """Renames the image's files."""
    saved = JobContainers(containers=containers)
    held = network.held_sockets(pids) if containers else {}
    for file in files if containers else ():
        if (name := binds.on_node(file.regular.name)) != file.regular.name:
            saved.files[file.id].in_container = file.regular.name
            saved.files[file.id].on_node = file.regular.name = name
        if file.unix.name.startswith(b"/") and file.unix.inode in held:
            _name_socket(file.unix, held[file.unix.inode][0], binds)
    return saved


def name_in_container(saved: JobContainers, files: Iterable[File]) -> None:
    """Back again, unless the restore has given the job another file."""
    for file in files:
        if file.id in saved.files and file.regular.name == saved.files[file.id].on_node:
            file.regular.name = saved.files[file.id].in_container


def _name_socket(unix: Unix, pid: int, binds: Binds) -> None:
    """CRIU looks for it, and binds it, outside the container."""
    root, path = processes.root(pid), unix.name.rstrip(b"\0")
    if root in binds.roots and not inside(path, [root]) and binds.on_node(root + path) != path:
        unix.name = root + unix.name
        with contextlib.suppress(OSError):
            status = os.lstat(b"/proc/%d/root%s" % (pid, path))
            unix.deleted = not stat.S_ISSOCK(status.st_mode)
            unix.rights.CopyFrom(
                Unix.Rights(mode=status.st_mode, uid=status.st_uid, gid=status.st_gid)
            )


def _source(mount: Mount, of_node: list[Mount]) -> bytes:
    """Of several paths to it on the node, the one that the container has too, or the shortest."""
    showing = [m for m in of_node if m.device == mount.device and mount.root.is_relative_to(m.root)]
    paths = (bytes(each.point / mount.root.relative_to(each.root)) for each in showing)
    return max(paths, key=lambda path: (bytes(mount.point).endswith(path), -len(path)), default=b"")

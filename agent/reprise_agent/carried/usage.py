"""How the frozen job uses each file that has a path, from CRIU's own list of them."""

import contextlib
import os
import stat
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from reprise_agent.carried.view import View
from reprise_agent.linux import maps
from reprise_proto.v1.criu_pb2 import File, Regular, Remap

LINKED, GHOST = 0, 1
_KERNELS = (b"/proc/", b"/sys/")


@dataclass
class Use:
    writers: list[Regular] = field(default_factory=list)
    mapped: bool = False
    mapped_for_writing: bool = False
    nameless: bool = False
    """The path is a link that CRIU made, and will remove."""

    @property
    def written(self) -> bool:
        return bool(self.writers) or self.mapped_for_writing

    @property
    def appending(self) -> bool:
        return self.at_end(-1)

    def at_end(self, size: int) -> bool:
        return bool(self.writers and not self.mapped_for_writing) and all(
            writer.flags & os.O_APPEND or writer.position == size for writer in self.writers
        )


@contextlib.contextmanager
def links_resolved(view: View, files: list[File], remaps: list[Remap]) -> Iterator[set[bytes]]:
    """Renames files that lost the name they were opened by, as semaphores do, and have another.

    CRIU's way is to leave a link of its own in the job's folder until the restore. Yields those
    of its links for which no other name was found, and removes them afterwards.
    """
    by_id = {file.id: file.regular for file in files}
    linked = [remap for remap in remaps if remap.kind == LINKED]
    links = {by_id[remap.stand_in].name for remap in linked}
    names: dict[int, bytes] = {}
    for folder in {os.path.dirname(link) for link in links}:
        for path, status in view.entries(folder):
            # NFS keeps a deleted file under such a name, but only until the job ends.
            if path not in links and not os.path.basename(path).startswith(b".nfs"):
                names.setdefault(status.st_ino, path)
    for remap in linked:
        link = by_id[remap.stand_in].name
        by_id[remap.file].name = names.setdefault(view.do(os.lstat, view.at(link)).st_ino, link)
    stand_ins = {remap.stand_in for remap in linked}
    files[:] = [file for file in files if file.id not in stand_ins]
    remaps[:] = [remap for remap in remaps if remap.kind != LINKED]
    nameless = links & set(names.values())
    for link in links - nameless:
        view.do(os.unlink, view.at(link))
    yield nameless
    for link in nameless:
        view.do(os.unlink, view.at(link))


def find_uses(
    view: View, pids: list[int], files: list[File], remaps: list[Remap], nameless: set[bytes]
) -> dict[bytes, Use]:
    remapped = {remap.file for remap in remaps}
    uses: dict[bytes, Use] = defaultdict(Use)
    for file in files:
        entry = file.regular
        if (
            not entry.name.startswith(b"/")
            or entry.name.startswith(_KERNELS)
            or file.id in remapped
        ):
            continue
        use = uses[entry.name]
        use.nameless = entry.name in nameless
        if entry.flags & (os.O_WRONLY | os.O_RDWR) and stat.S_ISREG(entry.mode):
            use.writers.append(entry)
    by_inode = defaultdict(list)
    for path in uses:
        with contextlib.suppress(OSError):
            if status := view.status(path):
                by_inode[status.st_ino].append(path)
    for region in maps.regions_of_all(pids):
        for path in [region.path] if region.path in uses else by_inode.get(region.inode, []):
            uses[path].mapped = True
            uses[path].mapped_for_writing |= region.shared and region.writable
    return dict(uses)

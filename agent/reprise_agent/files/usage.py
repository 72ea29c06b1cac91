"""How the frozen job uses each file that has a path, from CRIU's own list of them."""

import contextlib
import os
import re
import stat
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from reprise_agent.files.containers import Binds
from reprise_agent.files.view import View, shown
from reprise_core.linux import maps
from reprise_proto.errors import RepriseError
from reprise_proto.v1.criu_pb2 import File, Regular, Remap

LINKED, GHOST = 0, 1
_KERNELS = (b"/proc/", b"/sys/")
_WRITES = os.O_WRONLY | os.O_RDWR
_SILLY_NAME = re.compile(rb"/\.nfs[0-9a-f]{24}\Z")
"""NFS keeps a deleted file under such a name, but only until the job ends."""


@dataclass
class Use:
    writers: list[Regular] = field(default_factory=list)
    mapped: bool = False
    mapped_for_writing: bool = False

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


def resolve_links(
    view: View,
    files: list[File],
    remaps: list[Remap],
    link_remaps: Mapping[int, int],
    log_folders: list[bytes],
) -> None:
    """Renames files that lost the name they were opened by, as semaphores do, and have another.

    One for which no other is found is named as CRIU's link to it would be, and only `view` has it.
    """
    by_id = {file.id: file.regular for file in files}
    linked = [remap for remap in remaps if remap.kind == LINKED]
    names: dict[int, bytes] = {}
    silly: Counter[int] = Counter()
    for folder in {os.path.dirname(by_id[remap.stand_in].name) for remap in linked}:
        for path, status in view.entries(folder):
            if is_silly(path):
                silly[status.st_ino] += 1
            else:
                names.setdefault(status.st_ino, path)
    # Nor does the name count under which the undo log keeps a file that the job has removed.
    for folder in log_folders if linked else ():
        silly.update(status.st_ino for _, status in view.entries(folder))
    for remap in linked:
        file, link = by_id[remap.file], by_id[remap.stand_in].name
        status = view.do(os.fstat, link_remaps[remap.stand_in])
        if names.setdefault(status.st_ino, link) == link:
            view.nameless[link] = link_remaps[remap.stand_in]
        # Only a copy can travel, which would no longer be the file that its other name shows.
        if names[status.st_ino] in view.nameless and (
            not stat.S_ISREG(status.st_mode)
            or (file.flags & _WRITES and status.st_nlink > silly[status.st_ino])
        ):
            raise RepriseError(
                f"the job uses {shown(file.name)}, which now has a name only in another folder.",
                "Have it open the file by that name, or rename the file instead of linking it.",
            )
        file.name = names[status.st_ino]
    stand_ins = {remap.stand_in for remap in linked}
    files[:] = [file for file in files if file.id not in stand_ins]
    remaps[:] = [remap for remap in remaps if remap.kind != LINKED]


def is_silly(path: bytes) -> bool:
    return bool(_SILLY_NAME.search(path))


def is_nameless(path: bytes) -> bool:
    return os.path.basename(path).startswith(b"link_remap.")


def find_uses(
    view: View, pids: list[int], files: list[File], remaps: list[Remap], binds: Binds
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
        if entry.flags & _WRITES and stat.S_ISREG(entry.mode):
            use.writers.append(entry)
    by_inode = defaultdict(list)
    for path in uses:
        with contextlib.suppress(OSError):
            if status := view.status(path):
                by_inode[status.st_ino].append((path, status.st_dev))
    for region in maps.regions_of_all(pids):
        name = binds.on_node(region.path)
        for path in [name] if name in uses else _renamed(region, name, by_inode[region.inode]):
            uses[path].mapped = True
            uses[path].mapped_for_writing |= region.shared and region.writable
    return dict(uses)


def _renamed(region: maps.Region, name: bytes, alike: list[tuple[bytes, int]]) -> list[bytes]:
    """Which of the files with its inode's number, by path and device, a region maps.

    Overlay and Btrfs show a mapping with another device than its file, so the folder counts too.
    A System V segment has its id for that number.
    """
    return [
        path
        for path, device in alike
        if device == region.device
        or (os.path.dirname(path) == os.path.dirname(name) and not name.startswith(b"/SYSV"))
    ]

"""Noting the frozen job's files, and copying those that may not be there at the restore."""

import contextlib
import os
import stat
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache

from reprise_agent.files.authorship import appends_to, scripts, working_files
from reprise_agent.files.other_writers import OtherWriters
from reprise_agent.files.places import (
    Places,
    closed_files,
    inside,
    is_system,
    lineage,
    rotated_from,
    small_folder,
)
from reprise_agent.files.usage import Use
from reprise_agent.files.view import View, sample, shown
from reprise_agent.image.writer import Writer
from reprise_proto.errors import RepriseError
from reprise_proto.v1.process_pb2 import SavedFile, SavedFiles

STREAM = "reprise-files"
LARGEST_OPEN = 64 << 20
"""Of a file that the job has open on shared storage. A larger one is only noted."""
ALL_OPEN = 512 << 20
LARGEST_LIBRARY = 256 << 20
DRIVER_LIBRARIES = (b"libcuda.", b"libnvidia-")
"""They must match the node's kernel module, so an old copy is of no use."""


@dataclass(frozen=True)
class FrozenFiles:
    view: View
    places: Places
    uses: Mapping[bytes, Use]
    other_writers: OtherWriters
    commands: list[tuple[bytes, list[bytes]]]
    """Each process's folder and arguments."""
    since_ns: int
    """When this run began."""
    earlier: Mapping[bytes, SavedFile]
    """Of the last checkpoint."""
    supplied: set[bytes]
    """What Reprise gave the job to read or run. An upgrade may replace it, and a drill has no shim
    to make it again, so it is copied wherever it is."""
    private: bytes
    """The folder of the private copies that an earlier restore gave the job."""


def capture(frozen: FrozenFiles, writer: Writer) -> SavedFiles:
    saved = SavedFiles(
        taken_ns=time.time_ns(),
        own_folders=sorted(frozen.places.own),
        scratch_folders=sorted(frozen.places.scratch),
        working_folders=sorted({folder for folder, _ in frozen.commands}),
        excluded=frozen.places.excluded,
        removed=frozen.places.removed,
    )
    copier = _Copier(frozen, writer)
    for file in _all_described(frozen):
        path = file.path
        try:
            if stat.S_ISREG(file.mode):
                copier.add(file)
            elif stat.S_ISLNK(file.mode):
                file.target = frozen.view.do(os.readlink, frozen.view.at(path))
            elif not (file.local and (stat.S_ISDIR(file.mode) or stat.S_ISFIFO(file.mode))):
                continue
        except OSError as error:
            if file.role == SavedFile.ROLE_NEARBY or not file.local:
                continue
            raise RepriseError(
                f"cannot copy {shown(path)}, which travels with the job: {error.strerror}.",
                "Make it readable, or leave it out with --exclude.",
            ) from None
        saved.files.append(file)
    writer.add_bytes(STREAM, saved.SerializeToString())
    return saved


def _all_described(frozen: FrozenFiles) -> list[SavedFile]:
    files = {path: _described(frozen, path, status) for path, status in _candidates(frozen)}
    folders = {folder for folder, _ in frozen.commands}
    known = {step for path in frozen.earlier for step in lineage(path)}
    found = working_files(frozen.view, frozen.places, folders, frozen.since_ns, known)
    text = cache(lambda: scripts(frozen.view, frozen.commands))
    for path, status, relative in found:
        file = files.setdefault(path, _described(frozen, path, status))
        if file.role == SavedFile.ROLE_NEARBY and path not in frozen.other_writers.used:
            file.relative_path, file.in_script = relative, relative in text()
        elif file.role == SavedFile.ROLE_READ and path not in frozen.other_writers.written:
            file.relative_path, file.in_script = relative, appends_to(text(), relative)
    return [file for _, file in sorted(files.items())]


def _candidates(frozen: FrozenFiles) -> Iterator[tuple[bytes, os.stat_result]]:
    view, places = frozen.view, frozen.places
    used = {step for path in frozen.uses for step in lineage(path)}
    foreign = {step for path in frozen.other_writers.used for step in lineage(path)} - used
    working = {folder for folder, _ in frozen.commands}
    known = set(frozen.earlier).union(*(small_folder(view, places, top) for top in working))
    found = dict(closed_files(view, places, frozen.since_ns, known, foreign))
    yield from found.items()
    folders = {step for path in (*found, *frozen.uses) for step in lineage(os.path.dirname(path))}
    for path in {*frozen.uses, *filter(places.is_local, folders)} - set(found):
        with contextlib.suppress(PermissionError):  # Then the user cannot have changed it either.
            if status := view.status(path):
                yield path, status


def _described(frozen: FrozenFiles, path: bytes, status: os.stat_result) -> SavedFile:
    use = frozen.uses.get(path)
    file = SavedFile(
        path=path,
        role=_role(frozen, path, use),
        local=frozen.places.is_local(path),
        mode=status.st_mode,
        size=status.st_size,
        mtime_ns=status.st_mtime_ns,
        ctime_ns=status.st_ctime_ns,
        device=status.st_dev,
        inode=status.st_ino,
        in_use=use is not None,
    )
    if use and use.written:
        file.at_end, file.appending = use.at_end(file.size), use.appending
        # After an append the position is the end, until somebody else appends.
        overtaken = 0 < max((writer.position for writer in use.writers), default=0) < file.size
        before = path in frozen.earlier and frozen.earlier[path].shared
        file.shared = file.appending and (
            overtaken or before or path in frozen.other_writers.written
        )
    elif file.role == SavedFile.ROLE_NEARBY and path not in frozen.other_writers.used:
        log = frozen.uses.get(rotated_from(path) or b"")
        file.rotated = bool(log and log.written)
    return file


def _role(frozen: FrozenFiles, path: bytes, use: Use | None) -> SavedFile.Role.ValueType:
    if use and (path in frozen.view.nameless or inside(path, [frozen.private])):
        return SavedFile.ROLE_PRIVATE
    if (use and use.written) or frozen.places.is_own(path):
        return SavedFile.ROLE_OWN
    return SavedFile.ROLE_READ if use else SavedFile.ROLE_NEARBY


class _Copier:
    def __init__(self, frozen: FrozenFiles, writer: Writer) -> None:
        self._frozen = frozen
        self._writer = writer
        self._by_inode: dict[tuple[int, int], SavedFile] = {}
        self._allowance = ALL_OPEN

    def add(self, file: SavedFile) -> None:
        twin = self._by_inode.get((file.device, file.inode))
        if twin and twin.stream:
            file.stream, file.sample = twin.stream, twin.sample
            return
        stream = f"reprise-file-{file.device:x}-{file.inode:x}" if self._is_held(file) else ""
        earlier = self._unchanged(file)
        if earlier and (not stream or self._writer.reuse(stream, earlier.stream)):
            file.sample = earlier.sample
        else:
            with self._frozen.view.opened(file.path) as fd:
                file.sample = sample(fd, file.size)
                if stream:
                    self._writer.add_file(stream, fd, file.size)
        file.stream = stream
        self._by_inode[file.device, file.inode] = file

    def _unchanged(self, file: SavedFile) -> SavedFile | None:
        """Writing through a mapping need not change a file's times."""
        earlier, use = self._frozen.earlier.get(file.path), self._frozen.uses.get(file.path)
        if earlier is None or earlier.role == SavedFile.ROLE_PRIVATE:
            return None
        mapped = (use and use.written) or (earlier.in_use and earlier.role == SavedFile.ROLE_OWN)
        facts = ("size", "mtime_ns", "ctime_ns", "device", "inode")
        same = all(getattr(file, fact) == getattr(earlier, fact) for fact in facts)
        return earlier if same and not mapped else None

    def _is_held(self, file: SavedFile) -> bool:
        frozen = self._frozen
        if file.local or file.role == SavedFile.ROLE_PRIVATE or file.path in frozen.supplied:
            return True
        closed = file.role == SavedFile.ROLE_NEARBY and not file.rotated
        if closed or frozen.places.is_excluded(file.path):
            return False
        if file.role == SavedFile.ROLE_READ and frozen.uses[file.path].mapped:
            driver = os.path.basename(file.path).startswith(DRIVER_LIBRARIES)
            updatable = is_system(file.path) and frozen.places.updatable
            return updatable and file.size <= LARGEST_LIBRARY and not driver
        if file.size > min(LARGEST_OPEN, self._allowance):
            return False
        self._allowance -= file.size
        return True

"""Changing a file in place, for the sake of its other names and of those who have it open."""

import contextlib
import os
import stat
from collections.abc import Iterable, Iterator

from reprise_agent.files.view import View, blocks
from reprise_core.linux import syscalls
from reprise_proto.v1.undo_pb2 import Patch

_KEPT_WHOLE = 8 << 20
"""Of a larger file only the parts that are replaced are kept, in their places."""
_COMPARED = 4096


def prepare(
    view: View, path: bytes, after: Patch.Side, status: os.stat_result, kept: bytes, *, shared: bool
) -> Patch:
    """First saves into `kept` all that it replaces: for a shared file, from the first change on.

    An extent may have its bytes further on in the file itself.
    """
    with _opened(view, path, os.O_RDONLY) as fd:
        size, patch = status.st_size, Patch(path=path, after=after, shared=shared)
        patch.before.size, patch.before.mode = size, status.st_mode
        patch.before.mtime_ns = status.st_mtime_ns
        changed = [(e.offset, min(size, e.offset + e.size)) for e in after.extents]
        changed = [(start, end) for start, end in [*changed, (after.size, size)] if start < end]
        shift = changed[0][0] if shared and changed else 0
        for start, end in changed:
            extent = patch.before.extents.add(offset=start, size=end - start)
            extent.source, extent.source_offset = kept, start - shift
        for extent in (extent for extent in patch.after.extents if extent.source == path):
            extent.source, extent.source_offset = kept, extent.source_offset - shift
        if changed:
            view.make_folders(os.path.dirname(kept))
            with view.opened(kept, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as copy:
                for start, end in [(shift, size)] if shared or size <= _KEPT_WHOLE else changed:
                    for first, last in view.data_ranges(fd, start, end):
                        view.write(copy, first - shift, blocks(fd, first, last))
                view.do(os.ftruncate, copy, size - shift)
                os.fsync(copy)
    return patch


def apply(view: View, patch: Patch, *, forward: bool = True) -> None:
    """However much of either way has been done before."""
    side = patch.after if forward else patch.before
    if side.extents or patch.before.size != patch.after.size:
        with _opened(view, patch.path, os.O_RDWR) as fd:
            end = _present_end(view, fd, patch) if patch.shared else None
            later = b"" if end is None else b"".join(blocks(fd, end))
            write_extents(view, fd, side.extents)
            size = view.write(fd, side.size, [later])
            # Those who append take no lock, so this leaves them as short a moment as it can.
            while (
                end is not None
                and side.size < end
                and (more := os.pread(fd, 1 << 20, end + len(later)))
            ):
                size, later = view.write(fd, size, [more]), later + more
            view.do(os.ftruncate, fd, size)
            os.fsync(fd)
    place = view.at(patch.path)
    if patch.before.mode != patch.after.mode:
        view.do(os.chmod, place, stat.S_IMODE(side.mode))
    if side.HasField("mtime_ns") and view.do(os.stat, place).st_size == side.size:
        with contextlib.suppress(PermissionError):  # Only its owner may.
            view.do(os.utime, place, ns=(side.mtime_ns, side.mtime_ns))


def write_extents(view: View, fd: int, extents: Iterable[Patch.Extent]) -> None:
    """Holes stay holes."""
    for extent in extents:
        at, shift = extent.offset, extent.offset - extent.source_offset
        if extent.source:
            with view.opened(extent.source) as source:
                ranges = view.data_ranges(source, at - shift, at - shift + extent.size)
                for first, last in ranges:
                    _clear(view, fd, at, first + shift)
                    at = view.write(fd, first + shift, blocks(source, first, last))
        _clear(view, fd, at, extent.offset + extent.size)


def _clear(view: View, fd: int, start: int, end: int) -> None:
    for first, last in list(view.data_ranges(fd, start, end)):
        try:
            view.do(syscalls.punch_hole, fd, first, last - first)
        except OSError:  # This file system has no way to.
            view.write(fd, first, (bytes(len(block)) for block in blocks(fd, first, last)))


def _present_end(view: View, fd: int, patch: Patch) -> int:
    """Of the side that the file has. What follows is what others have appended since."""
    before, size = patch.before, min(_COMPARED, patch.before.size - patch.after.size)
    last = before.extents[-1]
    with view.opened(last.source) as kept:
        old = os.pread(kept, size, last.source_offset + last.size - size)
    return before.size if os.pread(fd, size, before.size - size) == old else patch.after.size


@contextlib.contextmanager
def _opened(view: View, path: bytes, flags: int) -> Iterator[int]:
    """The job may have taken its own rights to it away."""
    with contextlib.ExitStack() as stack:
        try:
            fd = stack.enter_context(view.opened(path, flags))
        except PermissionError:
            with view.unlocked([path]):
                fd = stack.enter_context(view.opened(path, flags))
        yield fd

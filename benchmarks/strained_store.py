"""A file system that behaves like an overloaded file server: `strained_store BACKING MOUNT LOG`.

It is a model, not a measurement of any product. One server takes requests in order at `PEAK`.
Beyond `EASY_DEPTH` outstanding requests each one costs more, and at `HALVING_DEPTH` twice as much.
Syncs and listings wait in the same queue, so leases suffer with the data. Every transfer is
logged when it ends, as a monotonic time and a size.
"""

import os
import struct
import sys
import threading
import time

import mfusepy

PEAK = 125e6
"""Well above the benchmark's budget, so that the store does not hide an overshoot."""
EASY_DEPTH = 8
HALVING_DEPTH = 64
ENTRY = struct.Struct("<dI")
_METADATA_BYTES = 4096
_STAT = ("st_mode", "st_uid", "st_gid", "st_size", "st_nlink")


class StrainedStore(mfusepy.Operations):
    use_ns = True

    def __init__(self, backing, log):
        self._root = backing
        self._log = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        self._lock = threading.Lock()
        self._depth = 0
        self._busy_until = 0.0

    def _serve(self, size, *, logged=True):
        with self._lock:
            self._depth += 1
            strain = max(0, self._depth - EASY_DEPTH) / (HALVING_DEPTH - EASY_DEPTH)
            start = max(self._busy_until, time.monotonic())
            end = self._busy_until = start + size / PEAK * (1 + strain)
        time.sleep(max(0, end - time.monotonic()))
        with self._lock:
            self._depth -= 1
        if logged:
            os.write(self._log, ENTRY.pack(end, size))

    def _own(self, path):
        os.chown(self._root + path, *mfusepy.fuse_get_context()[:2])

    def getattr(self, path, fh=None):
        status = os.lstat(self._root + path) if path else os.fstat(fh)
        return {name: getattr(status, name) for name in _STAT}

    def statfs(self, path):
        status = os.statvfs(self._root)
        return {name: getattr(status, name) for name in dir(status) if name.startswith("f_")}

    def readdir(self, path, fh):
        self._serve(_METADATA_BYTES, logged=False)
        with os.scandir(self._root + path) as entries:
            kinds = {entry.name: 0o040000 if entry.is_dir() else 0o100000 for entry in entries}
        return [(name, {"st_mode": kind}, 0) for name, kind in kinds.items()]

    def mkdir(self, path, mode):
        os.mkdir(self._root + path, mode)
        self._own(path)

    def create(self, path, mode, fi=None):
        handle = os.open(self._root + path, os.O_RDWR | os.O_CREAT | os.O_EXCL, mode)
        self._own(path)
        return handle

    def open(self, path, flags):
        return os.open(self._root + path, flags & os.O_ACCMODE)

    def read(self, path, size, offset, fh):
        data = os.pread(fh, size, offset)
        self._serve(len(data))
        return data

    def write(self, path, data, offset, fh):
        self._serve(len(data))
        return os.pwrite(fh, data, offset)

    def fsync(self, path, datasync, fh):
        self._serve(_METADATA_BYTES, logged=False)

    def release(self, path, fh):
        os.close(fh)

    def link(self, target, source):
        os.link(self._root + source, self._root + target)

    def rename(self, old, new):
        os.rename(self._root + old, self._root + new)

    def unlink(self, path):
        os.unlink(self._root + path)

    def rmdir(self, path):
        os.rmdir(self._root + path)


if __name__ == "__main__":
    backing, mount, log = sys.argv[1:]
    switches = ("foreground", "allow_other", "default_permissions", "direct_io", "big_writes")
    mfusepy.FUSE(
        StrainedStore(backing, log), mount, hard_remove=True, **dict.fromkeys(switches, True)
    )

"""What the user's other processes on this node are doing with files."""

import contextlib
import os
from dataclasses import dataclass, field

from reprise_core.linux import processes


@dataclass
class OtherWriters:
    used: set[bytes] = field(default_factory=set)
    written: set[bytes] = field(default_factory=set)


def find_other_writers(uid: int, shim: int, job: list[int]) -> OtherWriters:
    """The shim's ancestors are no strangers: their streams and folders are the job's too."""
    family, found = {*job, *processes.ancestry(shim)}, OtherWriters()
    tree = processes.file_tree(shim)
    for pid in processes.owned_by(uid):
        if pid in family or processes.file_tree(pid) != tree:
            continue
        with contextlib.suppress(OSError):
            found.used.add(os.readlink(f"/proc/{pid}/cwd".encode()))
        for fd, name in processes.descriptors(pid).items():
            found.used.add(os.fsencode(name))
            with contextlib.suppress(OSError):
                if os.lstat(f"/proc/{pid}/fd/{fd}").st_mode & 0o200:
                    found.written.add(os.fsencode(name))
    return found

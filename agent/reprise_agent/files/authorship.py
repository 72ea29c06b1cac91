"""Closed files in the job's working folders, such as a log that is opened anew for each line.

No descriptor shows who writes them, and other jobs share those folders. So one counts as the
job's only if it changed during the run, and the job can be seen to know its name.
"""

import contextlib
import heapq
import os
import re
import stat
import time
from collections.abc import Iterable, Iterator

from reprise_agent.files.places import Places
from reprise_agent.files.view import View
from reprise_agent.image.reader import Reader

_SEARCH_SECONDS = 1.0
"""The job is frozen meanwhile, and a folder on a parallel file system can be vast."""
_LARGEST_SCRIPT = 1 << 20
_LONGEST_PATH = 4096


def working_files(
    view: View,
    places: Places,
    folders: set[bytes],
    since_ns: int,
    known: set[bytes],
    seconds: float = _SEARCH_SECONDS,
) -> Iterator[tuple[bytes, os.stat_result, bytes]]:
    """Each with its path from its working folder. The newest folders are searched first."""
    deadline, seen = time.monotonic() + seconds, set(folders)
    pending = [(-time.time_ns(), folder, folder) for folder in sorted(folders - {b"/"})]
    while pending and time.monotonic() < deadline:
        _, folder, top = heapq.heappop(pending)
        for path, status in view.entries(folder, deadline):
            if status.st_uid != view.user.uid or path in seen or places.is_excluded(path):
                continue
            fresh = path in known or view.changed_since(path, status, since_ns)
            if stat.S_ISDIR(status.st_mode) and (fresh or folder == top):
                heapq.heappush(pending, (-status.st_mtime_ns, path, top))
            elif stat.S_ISREG(status.st_mode) and fresh:
                yield path, status, os.path.relpath(path, top)


def scripts(view: View, commands: Iterable[tuple[bytes, list[bytes]]]) -> bytes:
    """The job's command lines, each with its folder, and the text of the small files they name."""
    words = {os.path.join(folder, word) for folder, argv in commands for word in argv}
    texts = list(words)
    for path in words:
        with contextlib.suppress(OSError), view.opened(path) as fd:
            if os.fstat(fd).st_size <= _LARGEST_SCRIPT:
                texts.append(os.read(fd, _LARGEST_SCRIPT))
    return b"\0".join(texts)


def appends_to(text: bytes, name: bytes) -> bool:
    """That the job names a file which it reads says nothing of who writes it."""
    return bool(re.search(rb"(>>|tee +-a)[ \"']*(\./)?%s(?![\w.-])" % re.escape(name), text))


def remembered(reader: Reader, names: set[bytes]) -> set[bytes]:
    """Those that are somewhere in the job's memory.

    Only a name with a folder in it proves anything: a program may well have listed its own folder.
    """
    missing = {name for name in names if b"/" in name}
    wanted = set(missing)
    for stream in (name for name in reader.names() if name.startswith("pages-")):
        tail = b""
        for chunk in reader.read(stream) if missing else ():
            text = tail + chunk
            missing = {name for name in missing if name not in text}
            tail = text[-_LONGEST_PATH:]
            if not missing:
                break
    return wanted - missing

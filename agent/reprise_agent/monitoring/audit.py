"""The audit log: one JSON object a line, in ASCII.

`who` never comes from a request. Whatever does is a string inside `what` or `why`, escaped and cut
short. It is kept apart from stderr, where workers and libraries write users' text as it is.
"""

import contextlib
import datetime
import json
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path

from reprise_core.linux import processes
from reprise_core.settings import Settings
from reprise_proto.errors import Cause, RepriseError

SITE_LOG = Path("/var/log/reprise/audit.log")
LONGEST_TEXT = 256
Facts = Mapping[str, object]


class AuditLog:
    def __init__(self, settings: Settings, on_failure: Callable[[], None] = lambda: None) -> None:
        self._path = settings.audit_log or (None if settings.kubernetes else SITE_LOG)
        self._on_failure = on_failure
        self._lock = threading.Lock()

    def write(self, action: str, who: Facts, what: Facts, outcome: str, why: str = "") -> None:
        """A file that fails stops no checkpoint: the line goes to stderr instead."""
        now = datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")
        entry = {"time": now, "audit": action, "node": os.uname().nodename}
        line = json.dumps(
            _cut({**entry, "who": who, "what": what, "outcome": outcome, "why": why or None})
        )
        with self._lock:
            try:
                if self._path:
                    _append(self._path, line)
                else:
                    print(line, flush=True)
            except OSError as error:
                self._on_failure()
                with contextlib.suppress(OSError):
                    failure = {"event": "not audited", "why": f"{self._path}: {error.strerror}"}
                    print(json.dumps(failure | {"line": line}), file=sys.stderr, flush=True)

    @contextlib.contextmanager
    def around(self, action: str, what: Facts) -> Iterator[None]:
        """Something that this process does for whoever started it."""
        who = by_kernel(os.getuid(), os.getpid())
        try:
            yield
        except Exception as error:
            self.write(action, who, what, *verdict(error))
            raise
        self.write(action, who, what, "OK")


def audited(settings: Settings, action: str, what: Facts) -> AbstractContextManager[None]:
    """A command of the site's administrator, which works without the agent."""
    if settings.site and os.geteuid() == 0 and (settings.audit_log or not settings.kubernetes):
        return AuditLog(settings).around(action, what)
    return contextlib.nullcontext()


def by_kernel(uid: int, pid: int) -> Facts:
    """The login's uid tells who it was that used sudo."""
    return {"by": "kernel", "uid": uid, "pid": pid, "login_uid": processes.login_uid(pid)}


def verdict(error: Exception | None) -> tuple[str, str]:
    if isinstance(error, RepriseError):
        return error.cause.name, error.what
    return (Cause.INTERNAL.name, repr(error)) if error else ("OK", "")


def _cut(value: object) -> object:
    if isinstance(value, Mapping):
        return {key: _cut(inner) for key, inner in value.items() if inner is not None}
    if isinstance(value, str) and len(value) > LONGEST_TEXT:
        return value[:LONGEST_TEXT] + "..."
    return value


def _append(path: Path, line: str) -> None:
    """Opened for each line, so it can be rotated without a signal."""
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    flags = os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW
    with open(os.open(path, flags, 0o600), "ab") as file:
        size = os.fstat(file.fileno()).st_size
        torn = size and os.pread(file.fileno(), 1, size - 1) != b"\n"  # By a disk that was full.
        file.write(b"\n" * bool(torn) + line.encode() + b"\n")

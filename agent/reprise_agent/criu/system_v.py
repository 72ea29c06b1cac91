"""Which of the node's System V objects are the job's. preloads/system_v.c has CRIU save them.

The kernel notes only who used each last. One that no living process vouches for travels too, if
its user made it while the job ran: a copy of another's object does no harm, and a missing one does.
"""

import contextlib
import os
import subprocess
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from reprise_agent.linux import namespaces
from reprise_agent.linux.credentials import User
from reprise_agent.linux.entry import Entry, namespace, privileged
from reprise_core.linux import maps, processes, syscalls
from reprise_core.linux.processes import Process
from reprise_proto.errors import RepriseError

Result = TypeVar("Result")
Row = dict[str, str]

KINDS = ("shm", "sem", "msg")
LIMITS_IMAGE = "ipcns-var-"

_REMOVED = 0o1000
_TABLES = [f"/proc/sysvipc/{kind}" for kind in KINDS]
_LIST_SECONDS = 30
_KERNEL = Path("/proc/sys/kernel")
_LIMITS = ("sem", "msgmax", "msgmnb", "msgmni", "shmmax", "shmall", "shmmni")


@dataclass(frozen=True)
class Object:
    kind: str
    id: int
    removed: bool
    """It goes when it is last detached."""
    surely_own: bool


def objects_of(init: Process, user: User) -> list[Object]:
    pids = init.tree()
    parent = int(processes.status(init.pid)["PPid"][0])
    if namespace(init.pid, "ipc") != namespace(parent, "ipc"):  # A restore has made it for the job.
        return [_object(kind, row, False) for kind, row in _rows_within(init, user)]
    attached = {region.inode for pid in pids for region in _segments(pid)}
    began = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
    began += init.started / os.sysconf("SC_CLK_TCK")
    found = []
    for kind, row, users in _within(init.pid, _used_rows):
        own, others = users.intersection(pids), set(filter(Process.find, users - {*pids}))
        is_attached = kind == "shm" and int(row["shmid"]) in attached
        is_new = int(row["uid"]) == user.uid and int(row["ctime"]) >= int(began) - 1
        if is_attached or own or (is_new and not others and not int(row.get("nattch", 0))):
            made_here = is_new and bool(own) and not others
            found.append(_object(kind, row, made_here))
    if found and user.uid and (_KERNEL / "shm_next_id").stat().st_mode & 0o666 == 0o644:
        raise RepriseError(
            "the job uses System V objects, whose ids only root can choose before Linux 5.16.",
            "Have it use POSIX shared memory and semaphores.",
        )
    return found


def remove(objects: list[Object], shim: Process) -> None:
    """Of a job that has left the node, which would keep them until it is rebooted."""

    def remove_all() -> None:
        for found in objects:
            with contextlib.suppress(OSError):
                syscalls.remove_system_v(found.kind, found.id)

    if objects := [found for found in objects if found.surely_own]:
        with contextlib.suppress(OSError):
            _within(shim.pid, remove_all)


def copy_limits(shim: Process, init: Process) -> None:
    """Into the namespace that CRIU has made. Without root it keeps the kernel's defaults."""
    if privileged():
        limits = _within(shim.pid, lambda: {n: (_KERNEL / n).read_text() for n in _LIMITS})
        with contextlib.suppress(OSError):  # In a container they are read-only.
            _within(init.pid, lambda: [(_KERNEL / n).write_text(limits[n]) for n in limits])


def _object(kind: str, row: Row, surely_own: bool) -> Object:
    removed = kind == "shm" and bool(int(row["perms"], 8) & _REMOVED)
    return Object(kind, int([*row.values()][1]), removed, surely_own)


def _segments(pid: int) -> list[maps.Region]:
    return [r for r in maps.regions(pid, only_if=b"/SYSV") if r.path.startswith(b"/SYSV")]


def _within(pid: int, action: Callable[[], Result]) -> Result:
    if namespace(pid, "ipc") == namespace("self", "ipc"):
        return action()
    with open(namespaces.opened(pid, "ipc")) as ipc:
        return namespaces.inside(ipc.fileno(), action)


def _rows(tables: str) -> Iterator[tuple[str, Row]]:
    kinds = iter(KINDS)
    for words in map(str.split, tables.splitlines()):
        if words[0] == "key":
            kind, columns = next(kinds), words
        else:
            yield kind, dict(zip(columns, words, strict=False))


def _own_tables() -> str:
    return "".join(Path(table).read_text() for table in _TABLES if os.path.exists(table))


def _used_rows() -> list[tuple[str, Row, set[int]]]:
    """With the pids that made each or used it last."""
    return [
        (kind, row, syscalls.last_users(int(row["semid"]), int(row["nsems"])))
        if kind == "sem"
        else (kind, row, {int(pid) for column, pid in row.items() if column.endswith("pid")})
        for kind, row in _rows(_own_tables())
    ]


def _rows_within(init: Process, user: User) -> Iterator[tuple[str, Row]]:
    if privileged():
        return _rows(_within(init.pid, _own_tables))
    with Entry(user) as entry:  # Only a process without threads can join a user namespace.
        entry.join_namespaces(init, ("user", "ipc"))
        with entry.spawn(["/bin/cat", *_TABLES], {}, stdout=subprocess.PIPE) as lister:
            return _rows(lister.communicate(timeout=_LIST_SECONDS)[0].decode())

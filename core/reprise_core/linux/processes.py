"""Processes, as /proc shows them. Any of them may end between two reads."""

import contextlib
import os
import re
import signal
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

GONE = (FileNotFoundError, ProcessLookupError)
NO_LIMIT = 2**64 - 1
CONTAINERS = "/containers/"
"""In the agent's folder. Each user has a folder in it, with a root directory for each container."""
_CONTAINERS_ROOT = re.compile(rf"^/.*{CONTAINERS}[0-9]+/[0-9a-f]{{12}}(?=/dev/(?!shm/))")
_NO_LOGIN = 2**32 - 1

# Columns of /proc/PID/stat, counted from the one after the name.
_STATE, _FLAGS, _STARTED, _STACK = 0, 6, 19, 25
_PF_EXITING, _PF_SIGNALED = 4, 0x400
_SIGKILL = 1 << 8


class Stat(NamedTuple):
    state: str
    flags: int
    started: int
    stack: int

    @property
    def is_exiting(self) -> bool:
        return bool(self.flags & _PF_EXITING)


@dataclass(frozen=True)
class Process:
    """A pid that cannot be mistaken for a later process with the same number."""

    pid: int
    started: int

    @classmethod
    def find(cls, pid: int) -> "Process | None":
        """None if it has ended, reaped or not."""
        found = stat(pid)
        return cls(pid, found.started) if found and found.state not in "ZX" else None

    def alive(self) -> bool:
        return Process.find(self.pid) == self

    def tree(self) -> list[int]:
        """Its pid and those of its descendants, parents first. Empty once it has ended."""
        pids = [self.pid]
        for pid in pids:
            pids.extend(children(pid))
        return pids if self.alive() else []

    def kill_tree(self) -> None:
        """The root, a subreaper, goes last, so that nothing can slip out of the tree by forking."""
        killed = {self.pid}
        while victims := [pid for pid in self.tree() if pid not in killed]:
            killed.update(victims)
            _kill(victims)
        _kill(self.tree()[:1])

    def wait(self, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        while self.alive() and time.monotonic() < deadline:
            time.sleep(0.01)
        return not self.alive()


def _kill(pids: list[int]) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def stat(pid: int) -> Stat | None:
    """None if it has been reaped."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except GONE:
        return None
    if not fields:
        return None
    return Stat(fields[_STATE].decode(), *(int(fields[n]) for n in (_FLAGS, _STARTED, _STACK)))


def threads(pid: int) -> list[int]:
    try:
        return [int(name) for name in os.listdir(f"/proc/{pid}/task")]
    except GONE:
        return []


def children(pid: int) -> list[int]:
    found: list[int] = []
    for thread in threads(pid):
        with contextlib.suppress(*GONE):
            found += map(int, Path(f"/proc/{pid}/task/{thread}/children").read_text().split())
    return found


def status(pid: int) -> dict[str, list[str]]:
    """The words of each line of its status file, or of a thread's. Empty if it has been reaped."""
    try:
        # Not as text, in which a carriage return in its name would begin a line.
        text = Path(f"/proc/{pid}/status").read_bytes().decode(errors="replace")
    except GONE:
        return {}
    lines = (line.partition(":") for line in text.split("\n"))
    return {name: value.split() for name, _, value in lines if name}


def is_dying(thread: int) -> bool:
    """Or gone. Giving back its memory can take a process seconds after its last answer.

    The steps of its death are looked at in the order in which they come.
    """
    is_killed = int(status(thread).get("SigPnd", ["0"])[0], 16) & _SIGKILL
    found = stat(thread)
    return bool(is_killed or not found or found.flags & (_PF_SIGNALED | _PF_EXITING))


def inner_pid(pid: int) -> int:
    """The number by which a process, or a thread, knows itself. 0 if it has been reaped."""
    return int(status(pid).get("NSpid", ["0"])[-1])


def outer_pid(inner: int, beside: int) -> int:
    """Of the process that has this number in the PID namespace of `beside`. 0 if there is none."""
    namespace = os.readlink(f"/proc/{beside}/ns/pid")
    if namespace == os.readlink("/proc/self/ns/pid"):
        return inner
    for pid in everyone():
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/{pid}/ns/pid") == namespace and inner_pid(pid) == inner:
                return pid
    return 0


def name(pid: int) -> str:
    """Empty if it has been reaped."""
    return " ".join(status(pid).get("Name", []))


def program(pid: int) -> str:
    """The file that it runs, without the folder. For a script, unlike `name`, the interpreter."""
    try:
        return os.path.basename(os.readlink(f"/proc/{pid}/exe")).removesuffix(" (deleted)")
    except OSError:
        return ""


def tracer(pid: int) -> Process | None:
    return Process.find(int(status(pid).get("TracerPid", ["0"])[0]))


def describe(pid: int) -> str:
    """For messages: `python (pid 4121)`, with the id that its shim sees, and so its user."""
    ids = status(pid).get("NSpid", [str(pid)])
    is_restored = len(ids) > 1 and "reprise-keeper" in map(name, ancestry(pid))
    return f"{name(pid) or 'a process'} (pid {ids[-2] if is_restored else ids[-1]})"


def resident_bytes(pids: list[int]) -> int:
    """Roughly what an image of them would hold: their memory, less what files back."""
    kinds = ("RssAnon", "RssShmem", "VmSwap")
    return sum(1024 * int(s.get(kind, ["0"])[0]) for s in map(status, pids) for kind in kinds)


def ancestry(pid: int) -> list[int]:
    """It, its parent, and so on."""
    line = []
    while pid:
        line.append(pid)
        pid = int(status(pid).get("PPid", ["0"])[0])
    return line


def everyone() -> list[int]:
    return [int(entry) for entry in os.listdir("/proc") if entry.isdigit()]


def owned_by(uid: int) -> list[int]:
    found = []
    for pid in everyone():
        with contextlib.suppress(*GONE):
            if os.stat(f"/proc/{pid}").st_uid == uid:
                found.append(pid)
    return found


def descriptors(pid: int) -> dict[int, str]:
    """What each names. Empty if the process has ended, or may not be inspected."""
    found = {}
    with contextlib.suppress(OSError):
        for fd in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(*GONE):
                found[int(fd)] = as_device(os.readlink(f"/proc/{pid}/fd/{fd}"))
    return found


def as_device(path: str) -> str:
    """A device has one name, also if it was opened in a job's container."""
    return _CONTAINERS_ROOT.sub("", path) if CONTAINERS in path else path


def root(pid: int) -> bytes:
    """Its root directory. Empty if it has ended, or may not be inspected."""
    with contextlib.suppress(OSError):
        return os.readlink(b"/proc/%d/root" % pid)
    return b""


def environment(pid: int) -> dict[bytes, bytes]:
    """As it was when the program started."""
    entries = (entry.partition(b"=") for entry in _read(pid, "environ").split(b"\0"))
    return {name: value for name, _, value in entries}


def command(pid: int) -> tuple[bytes, list[bytes]]:
    """Its current folder and its arguments. A zombie has neither."""
    try:
        return os.readlink(b"/proc/%d/cwd" % pid), _read(pid, "cmdline").split(b"\0")[:-1]
    except GONE:
        return b"/", []


def limits(pid: int) -> list[list[int]]:
    """Soft and hard, by number. Not by prlimit, which needs CAP_SYS_RESOURCE even to read."""
    rows = Path(f"/proc/{pid}/limits").read_text().splitlines()[1:]
    return [[NO_LIMIT if w == "unlimited" else int(w) for w in r[25:].split()[:2]] for r in rows]


def seccomp_filters(pid: int) -> int:
    """Before Linux 5.9, 1 for any number."""
    found = status(pid)
    return int(found.get("Seccomp_filters", [found.get("Seccomp", ["0"]) != ["0"]])[0])


def login_uid(pid: int) -> int | None:
    """Of the login that it descends from, whatever ids it has taken since."""
    uid = int(_read(pid, "loginuid") or _NO_LOGIN)
    return None if uid == _NO_LOGIN else uid


def oom_score(pid: int) -> int:
    return int(Path(f"/proc/{pid}/oom_score_adj").read_text())


def file_tree(pid: int) -> list[tuple[int, int]]:
    """Equal for two processes to which a path means the same file, and empty for one that is gone.

    A container has another root directory. A drill's copy has the same, but another /usr.
    """
    found = []
    with contextlib.suppress(OSError):
        for folder in (".", "usr"):
            status = os.lstat(f"/proc/{pid}/root/{folder}")
            found.append((status.st_dev, status.st_ino))
    return found


def _read(pid: int, name: str) -> bytes:
    try:
        return Path(f"/proc/{pid}/{name}").read_bytes()
    except (*GONE, PermissionError):
        return b""

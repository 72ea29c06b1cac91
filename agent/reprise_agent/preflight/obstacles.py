"""What keeps a job from being checkpointed, found in /proc without disturbing it.

These are warnings, and explanations of a failure. They never keep CRIU from trying.
"""

import contextlib
import os
import re
import stat
from collections.abc import Callable, Iterator
from pathlib import Path

from reprise_agent.criu.deleted_mappings import ANONYMOUS
from reprise_agent.job import Job
from reprise_agent.linux import network
from reprise_agent.linux.entry import privileged
from reprise_agent.preflight.foreign_processes import find_foreign_processes
from reprise_agent.preflight.watches import watched
from reprise_core.linux import maps, processes, syscalls
from reprise_core.linux.mounts import mounts
from reprise_proto.errors import Again, RepriseError

Finding = tuple[str, str]
"""What a process does, and the cure."""

_SITE_AGENT = "Only a site agent can save that: ask an administrator to run `reprise agent`."
SAVE_ITSELF = "Let the program save its own state, and use --notify to warn it in time."
_FOREIGN_MEMBER = (
    "shares an epoll set with another process, which has added a descriptor of its own",
    "Have a child make its own event loop instead of using the one that it inherits.",
)

# By the start of a descriptor's name.
_DESCRIPTORS: dict[str, Finding] = {
    "anon_inode:[io_uring]": (
        "uses io_uring",
        "Under a site agent, and without --io-uring, programs are told that there is none.",
    ),
    "anon_inode:[perf_event]": ("uses performance counters", "Run it without the profiler."),
    "anon_inode:[userfaultfd]": ("handles its own page faults", SAVE_ITSELF),
    "anon_inode:bpf": ("holds a BPF object", "Run it without the tracer."),
    "/dev/infiniband/": (
        "uses InfiniBand",
        "Use shared memory and TCP (UCX_TLS=sm,self,tcp OMPI_MCA_btl=self,vader,tcp). Or let the "
        "program save its own state, and use --notify to warn it in time.",
    ),
}
_PLAIN_DEVICES = re.compile(r"/dev/(null|zero|full|u?random|tty\d*|ptmx|pts/.*|net/tun)|.*nvidia.*")


def find_obstacles(job: Job) -> list[RepriseError]:
    """One process is named for each, however many share it."""
    found: dict[Finding, int] = {}
    pids = job.init.tree()[1:]
    for pid in pids:
        for check in _CHECKS if privileged() else (*_CHECKS, _needs_root, _overlaid):
            with contextlib.suppress(OSError):  # It has ended, or is a stranger.
                for finding in check(pid):
                    found.setdefault(finding, pid)
    found |= _epolls(pids)
    if pids and not privileged():
        found |= _inner_connections(pids)
    return [
        *(error for error in find_foreign_processes(job) if not isinstance(error, Again)),
        *(
            RepriseError(f"{processes.describe(pid)} {what}.", cure)
            for (what, cure), pid in found.items()
        ),
    ]


def _descriptors(pid: int) -> Iterator[Finding]:
    for fd, name in processes.descriptors(pid).items():
        known = next((f for start, f in _DESCRIPTORS.items() if name.startswith(start)), None)
        if known:
            yield known
        elif name.startswith("/dev/") and not _PLAIN_DEVICES.fullmatch(name):
            mode = os.stat(f"/proc/{pid}/fd/{fd}").st_mode
            if stat.S_ISCHR(mode) or stat.S_ISBLK(mode):
                yield f"has the device {name} open", SAVE_ITSELF


def _watches(pid: int) -> Iterator[Finding]:
    if None in watched(pid):
        yield (
            "watches a path with inotify that it does not have open",
            "Have it poll instead, or start it outside.",
        )


def _leader(pid: int) -> Iterator[Finding]:
    has_ended = (found := processes.stat(pid)) and found.state == "Z"
    if has_ended and not all(map(processes.is_dying, processes.threads(pid))):
        yield (
            "runs on although its main thread has ended",
            "Have that thread wait for the others instead of calling `pthread_exit`.",
        )


def _multipath(pid: int) -> Iterator[Finding]:
    for _, fd in network.held_sockets([pid]).values():
        if os.getxattr(f"/proc/{pid}/fd/{fd}", "system.sockprotoname").startswith(b"MPTCP"):
            yield (
                "uses Multipath TCP",
                "For a Go program, set GODEBUG=multipathtcp=0. Under a site agent, and without "
                "--io-uring, programs are told that there is none.",
            )


def _queues(pid: int) -> Iterator[Finding]:
    for fd, name in processes.descriptors(pid).items():
        link = f"/proc/{pid}/fd/{fd}"
        if os.path.dirname(name) in ("/", "/dev/mqueue") and syscalls.is_message_queue(link):
            yield f"has the POSIX message queue {name} open", SAVE_ITSELF


def _epolls(pids: list[int]) -> dict[Finding, int]:
    """CRIU wants the first process that has a set to have all that is in it."""
    seen: set[str] = set()
    for pid in pids:
        descriptors = processes.descriptors(pid)
        for fd in (fd for fd, name in descriptors.items() if name == "anon_inode:[eventpoll]"):
            with contextlib.suppress(OSError):
                listing = Path(f"/proc/{pid}/fdinfo/{fd}").read_text().partition("tfd:")[2]
                numbers = map(int, re.findall(r"(?:^|tfd:) *(\d+) events", listing))
                for number in numbers if listing not in seen else ():
                    if not any(
                        syscalls.is_in_epoll(pid, n, fd, number) for n in (number, *descriptors)
                    ):
                        return {_FOREIGN_MEMBER: pid}
                seen.add(listing)
    return {}


def _tracer(pid: int) -> Iterator[Finding]:
    if tracer := int(processes.status(pid).get("TracerPid", ["0"])[0]):
        yield f"is being traced by {processes.describe(tracer)}", "Detach the debugger or tracer."


def _needs_root(pid: int) -> Iterator[Finding]:
    if processes.seccomp_filters(pid):
        yield "has a seccomp filter", _SITE_AGENT
    reachable = {os.readlink(f"/proc/{pid}/exe"), *processes.descriptors(pid).values()}
    for region in maps.regions(pid, only_if=maps.DELETED):
        name = os.fsdecode(region.path)
        is_file = region.path.endswith(maps.DELETED) and not region.path.startswith(ANONYMOUS)
        if is_file and not region.shared and name not in reachable:
            yield f"maps a deleted file, {name.removesuffix(' (deleted)')}", _SITE_AGENT
            return


def _overlaid(pid: int) -> Iterator[Finding]:
    """Without root CRIU finds a mapped file by its path, and wants the device to match."""
    program = os.stat(f"/proc/{pid}/exe")
    for first in maps.regions(pid)[:1]:
        moved = first.inode == program.st_ino and first.device != program.st_dev
        if moved and any(mount.kind == "overlay" for mount in mounts()):
            yield "runs from an overlay file system", f"In Apptainer, add --underlay. {_SITE_AGENT}"


def _inner_connections(pids: list[int]) -> dict[Finding, int]:
    for found, pid, _ in network.inner_connections(pids):
        port = min(found.own[1], found.peer[1])
        return {(f"has a TCP connection inside the job, on port {port}", _SITE_AGENT): pid}
    return {}


_CHECKS: tuple[Callable[[int], Iterator[Finding]], ...] = (
    _descriptors,
    _watches,
    _leader,
    _multipath,
    _queues,
    _tracer,
)

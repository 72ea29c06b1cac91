"""Who and when the job was: its ids, its groups, its filters and its clocks."""

from dataclasses import replace

from reprise_agent.linux.clocks import read_clocks
from reprise_agent.linux.credentials import User
from reprise_core.linux import processes
from reprise_core.linux.processes import Process
from reprise_proto.v1.process_pb2 import ProcessState

_SPARE_IDS = 500
"""Room for CRIU, its hooks and whatever they run. Apptainer gets as much for each container."""
_FIRST_ORDINARY_ID = 300


def describe_tree(pids: list[int], shim: Process, containers: int, state: ProcessState) -> None:
    """`pids` are frozen, and init is the first."""
    init = processes.status(pids[0])
    state.init_pid = int(init["NSpid"][-1])
    taken = {id_ for pid in pids for id_ in _ids(pid)}
    state.spare_pid = spare_pid(taken, _SPARE_IDS * (1 + containers))
    state.gid = int(init["Gid"][0])
    state.groups.extend(map(int, init["Groups"]))
    # Init may have added its own, and may have more from an earlier shim than this one has.
    filters = processes.seccomp_filters
    state.seccomp_filters = max(filters(shim.pid), filters(pids[0]) - 1 - state.trapped)


def note_clocks(init: Process, state: ProcessState) -> None:
    """As soon as all threads are frozen, so that the dump does not count. No sooner, or they would
    go back for a thread that has read them since.
    """
    clocks = read_clocks(init.pid)
    state.monotonic_ns, state.boottime_ns = clocks["monotonic"], clocks["boottime"]


def spare_pid(taken: set[int], wanted: int = _SPARE_IDS) -> int:
    """The lowest id that is followed by enough free ones."""
    start = _FIRST_ORDINARY_ID
    for id_ in sorted(taken):
        if id_ > start + wanted:
            break
        start = max(start, id_)
    return start


def former_self(state: ProcessState, user: User) -> User:
    """CRIU cannot change groups, so it must start with those that the job had."""
    return replace(user, gid=state.gid, groups=tuple(state.groups))


def _ids(pid: int) -> set[int]:
    status = processes.status(pid)
    leaders = {int(status[field][-1]) for field in ("NSpgid", "NSsid")}
    return leaders | set(map(processes.inner_pid, processes.threads(pid)))

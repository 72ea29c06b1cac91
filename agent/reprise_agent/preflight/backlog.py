"""Connections inside the job that no process holds an end of. Nobody can read their bytes."""

import time

from reprise_agent.criu import connections
from reprise_agent.linux import network
from reprise_agent.linux.network import End
from reprise_core.linux import processes
from reprise_core.linux.processes import Process
from reprise_proto.errors import RepriseError

_PASS_SECONDS = 10
_UNACCEPTED = (connections.ANSWERED, connections.ESTABLISHED, connections.CLOSE_WAIT)


def await_settled(init: Process) -> None:
    """A busy server has some all the time, so only one that stays counts."""
    found, deadline = unsettled(init), time.monotonic() + _PASS_SECONDS
    while found and time.monotonic() < deadline:
        time.sleep(0.05)
        found = {ends: error for ends, error in unsettled(init).items() if ends in found}
    for error in found.values():
        raise error


def unsettled(init: Process) -> dict[tuple[End, End], RepriseError]:
    if not (held := network.held_sockets(init.tree())):
        return {}
    sockets = network.tcp_sockets(init.pid)
    by_ends = {(each.own, each.peer): each for each in sockets}
    listeners = {
        each.own: held[each.inode][0]
        for each in sockets
        if each.state == connections.LISTENING and each.inode in held
    }
    found = {}
    for ends, end in ((ends, end) for ends, end in by_ends.items() if not end.inode):
        other, port = by_ends.get(ends[::-1]), end.own[1]
        is_own = bool(other and other.inode in held)
        has_gone = not (other and other.inode) and end.own[0] == end.peer[0] and end.unread > 1
        servers = [
            pid
            for (host, at), pid in listeners.items()
            if at == port and (host.is_unspecified or host == end.own[0])
        ]
        if servers and end.state in _UNACCEPTED and (is_own or has_gone):
            found[ends] = RepriseError(
                f"{processes.describe(servers[0])} has not accepted a connection that the job "
                f"has made to its port {port}.",
                "It can be saved once it has.",
            )
        elif other and is_own and end.undelivered > 1:  # The last "byte" is its FIN.
            found[ends] = RepriseError(
                f"{processes.describe(held[other.inode][0])} has much to read still from a "
                f"connection on port {other.own[1]}, whose other end the job has closed.",
                "It can be saved once it has read on.",
            )
    return found

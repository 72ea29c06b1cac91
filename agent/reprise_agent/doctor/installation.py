"""Checks of what Reprise itself needs here: CRIU, an agent and a store."""

import os
import socket
import stat
import tempfile
from pathlib import Path

from reprise_agent.criu.locate import find_criu
from reprise_agent.criu.prefix import closed_to_others
from reprise_agent.criu.trial import prove
from reprise_agent.criu.version import format_version
from reprise_agent.doctor.node import Finding, Node
from reprise_proto.errors import RepriseError

_ASK_ROOT = "Ask root to run `reprise doctor` on this node."
_DOOR_TIMEOUT = 5


def criu(node: Node) -> Finding:
    try:
        found = find_criu(node.settings.prefix)
    except RepriseError as error:
        if _agent_runs_criu(node):
            return Finding("warn", "you can see none, but the site agent may", _ASK_ROOT)
        return Finding("fail", error.what, error.cure)
    summary = f"{format_version(found.version)} in {found.home}"
    if node.is_root and node.settings.site is not None:
        program = Path(found.command[0]).resolve()
        if closed := closed_to_others(program):
            return Finding(
                "fail",
                f"{summary}, but it runs as each job's user, and {closed} is closed to them",
                f"Run `chmod o+x {closed}`, or `reprise setup` with another prefix.",
            )
        if loose := _changeable_by_others(program):
            return Finding(
                "fail",
                f"{summary}, but it runs with capabilities, and not only root can change {loose}",
                f"Run `chown root {loose} && chmod go-w {loose}`, or use another prefix.",
            )
    return Finding("ok", summary)


def dump_and_restore(node: Node) -> Finding:
    if _agent_runs_criu(node):
        return Finding("ok", "left to the site agent; `reprise drill` tries it")
    try:
        found = find_criu(node.settings.prefix)
    except RepriseError as error:
        return Finding("fail", "not tried, for want of a CRIU", error.cure)
    prove(found)
    return Finding("ok", "a process with a TCP socket survived")


def privileges(node: Node) -> Finding:
    site, door = node.settings.site, node.settings.runtime_dir / "door"
    if site is not None:
        try:
            _knock(door)
        except OSError as error:
            return Finding(
                "fail",
                f"{site} promises a site agent, but none answers at {door}: "
                f"{error.strerror or error}",
                f"As root, start the service reprise-agent, or `reprise agent --config {site}`.",
            )
        if node.settings.drain_file.exists():
            found = f"site agent at {door}, which is drained and takes no jobs"
            return Finding("warn", found, "As root, `reprise agent undrain`.")
        return Finding("ok", f"site agent at {door}")
    if node.is_root:
        return Finding("ok", "root, with an embedded agent")
    return Finding(
        "warn",
        "rootless: jobs that map deleted files, as DataLoader workers do, cannot be checkpointed",
        "Ask root to start a site agent: `reprise agent init`, then `reprise agent`.",
    )


def store(node: Node) -> Finding:
    location = node.settings.store_location
    if not os.path.isabs(location):
        return Finding("warn", "a URL, which is not checked here", "Try it with `reprise drill`.")
    # A store that does not exist yet is made on first use, and looking must not make it.
    path = Path(location)
    nearest = next(folder for folder in (path, *path.parents) if os.path.lexists(folder))
    try:
        with tempfile.TemporaryFile(dir=nearest, buffering=0) as file:
            file.write(bytes(4096))
            os.fsync(file.fileno())  # NFS reports a full quota only now.
    except OSError as error:
        return Finding(
            "fail",
            f"cannot write to {location}: {error.strerror}",
            f"Make {nearest} a folder that you can write to, or choose another with --store.",
        )
    return Finding("ok", f"{location} {'is writable' if nearest == path else 'can be created'}")


def _knock(door: Path) -> None:
    """A dead agent leaves its socket behind, so only a connection tells."""
    handle = os.open(door, os.O_PATH)  # Its own path may be too long for an address.
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
            connection.settimeout(_DOOR_TIMEOUT)
            connection.connect(f"/proc/self/fd/{handle}")
    finally:
        os.close(handle)


def _changeable_by_others(path: Path) -> Path | None:
    for step in (path, *path.parents):
        status = step.stat()
        writable = status.st_mode & 0o022 and not status.st_mode & stat.S_ISVTX
        if status.st_uid != 0 or writable:
            return step
    return None


def _agent_runs_criu(node: Node) -> bool:
    return not node.is_root and node.settings.site is not None

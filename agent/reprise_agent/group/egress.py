"""The way from a job's network to the outside.

slirp4netns makes each connection again from the node, as the job's user. So the node's firewall
sees what it would see without Reprise, and needs no forwarding and no rule.
"""

import os
import select
import shutil
import signal
import subprocess
from pathlib import Path

from reprise_agent.criu.install.build import EGRESS
from reprise_agent.criu.install.version import parse_version
from reprise_agent.criu.program import SEARCH_PATH, Criu
from reprise_agent.group import addresses
from reprise_agent.group.overlay import EGRESS_MTU
from reprise_agent.linux.entry import Entry
from reprise_agent.store.background import Background
from reprise_proto.errors import RepriseError

_OLDEST = (1, 3)
"""The first that takes a tap from its caller, and so needs no rights."""
_START_SECONDS = 60


def find_egress(criu: Criu) -> list[str]:
    """The one that came with CRIU, or else the system's."""
    if len(criu.command) > 1 and (own := Path(criu.command[0]).with_name(EGRESS)).exists():
        return [*criu.command[:-1], str(own)]
    if program := shutil.which(EGRESS, path=SEARCH_PATH):
        said = subprocess.run([program, "--version"], capture_output=True, timeout=_START_SECONDS)
        if parse_version(said.stdout.decode(errors="replace")) >= _OLDEST:
            return [program]
    raise RepriseError(
        f"a job on several nodes needs {EGRESS} 1.3 or later, and {os.uname().nodename} has none.",
        "Run `reprise setup` there as root.",
    )


def open_egress(
    command: list[str], entry: Entry, tap: int, lifeline: int
) -> "subprocess.Popen[bytes]":
    """It ends when the pipe `lifeline` has no writer."""
    ready, readiness = os.pipe()
    options = ["--netns-type=tapfd", f"--cidr={addresses.EGRESS}", f"--mtu={EGRESS_MTU}"]
    options += [f"--ready-fd={readiness}", f"--exit-fd={lifeline}", str(tap)]

    def spawn() -> "subprocess.Popen[bytes]":
        # A scheduler's warnings go to every process of the job.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        return entry.spawn([*command, *options], {}, [tap, readiness, lifeline], **streams)

    with open(ready, "rb", buffering=0) as answer:
        with open(readiness, "wb"):
            process = Background(spawn).result()
        if select.select([answer], [], [], _START_SECONDS)[0] and answer.read(1):
            return process
    close_egress(process)
    raise RepriseError(f"{EGRESS} did not start (status {process.returncode}).")


def close_egress(process: "subprocess.Popen[bytes]") -> None:
    process.kill()
    process.wait()

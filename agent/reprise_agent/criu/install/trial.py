"""Proving a CRIU on this node with a real dump and restore.

`criu check` and version numbers both pass releases that cannot dump on a newer kernel.
"""

import os
import shutil
import subprocess
import sys
import tempfile

from reprise_agent.criu.install import trial_stage
from reprise_agent.criu.install.version import format_version
from reprise_agent.criu.program import SEARCH_PATH, Criu
from reprise_proto.errors import RepriseError


class NoTrial(RepriseError):
    """The caller cannot stage a trial here, which says nothing about the CRIU."""


def prove(criu: Criu, timeout: float = 60) -> None:
    """Raises RepriseError unless a process with a TCP socket survives a dump and a restore."""
    with tempfile.TemporaryDirectory(prefix="reprise-trial-") as folder:
        try:
            # On a time-out unshare is killed, and --kill-child takes the namespace with it.
            result = subprocess.run(
                _command(criu),
                cwd=folder,
                env={"PATH": SEARCH_PATH},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=timeout,
            )
        except subprocess.TimeoutExpired as expired:
            raise _failure(criu, expired.stdout or b"", f"it hung for {timeout:g} s") from None
    if result.returncode == 0:
        return
    complaint = result.stderr.decode(errors="replace").strip()
    if not result.stdout:
        raise NoTrial(
            f"cannot make the namespaces for a trial of CRIU: {complaint}",
            "Run as root (in a container, with CAP_SYS_ADMIN), or allow user namespaces.",
        )
    raise _failure(criu, result.stdout, complaint)


def _command(criu: Criu) -> list[str]:
    unshare = shutil.which("unshare", path=SEARCH_PATH)
    if unshare is None:
        raise NoTrial("a trial of CRIU needs the program unshare.", "Install util-linux.")
    namespaces = [unshare, "--pid", "--net", "--mount-proc", "--fork", "--kill-child"]
    stage = [sys.executable, "-I", "-S", trial_stage.__file__, *criu.command]
    if os.geteuid() == 0:
        return [*namespaces, *stage]
    # Given CAP_SETUID, CRIU expects a whole range of ids, and only one is mapped.
    rootless = ["--map-root-user", "setpriv", "--bounding-set=-setuid"]
    return [*namespaces, *rootless, *stage]


def _failure(criu: Criu, steps: bytes, complaint: str) -> RepriseError:
    step = steps.decode().split()[-1] if steps else "start"
    return RepriseError(
        f"CRIU {format_version(criu.version)} ({criu.home}) failed to {step} a small process:\n"
        f"{complaint}",
        "`reprise setup` gets a newer CRIU, and `reprise doctor` checks the kernel.",
    )

"""Owns a site's PID namespace: `supervisor.main(STATE, keep)` in a process of its own.

The site ends when standard input closes, which the death of its starter also does, or when its
init is killed. The supervisor stays outside the namespace, so it is left to clean up either way.
"""

import contextlib
import os
import select
import shutil
import signal
import sys
from pathlib import Path

from testbed import cgroups, syscalls
from testbed.waiting import wait_until


def main(state: Path, keep: bool) -> None:
    syscalls.unshare_pids()
    init = os.fork()
    if init == 0:
        _be_init()
    ended = os.pidfd_open(init)
    signal.signal(signal.SIGTERM, lambda *_: os.kill(init, signal.SIGKILL))
    print(init, flush=True)
    select.select([sys.stdin, ended], [], [])
    os.kill(init, signal.SIGKILL)

    def emptied() -> bool:
        with contextlib.suppress(FileNotFoundError):  # Slurm may be removing its own cgroups
            cgroups.thaw(state.name)
        return cgroups.remove(state.name)

    wait_until(emptied, 30, "the site's cgroups to empty")
    select.select([ended], [], [], 30)
    os.waitpid(init, os.WNOHANG)
    if not keep:
        shutil.rmtree(state)


def _be_init() -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel then reaps every orphan
    os.close(sys.stdout.fileno())
    sys.stdin.read()
    os._exit(0)

"""One machine of a site: a set of namespaces, and a way to run commands in them.

Commands are direct children of the caller, with no wrapper left in between, so a `Popen`'s signals
and exit status are the command's own. The command itself sees a parent pid of 0.
"""

import contextlib
import os
import signal
import subprocess
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from testbed import syscalls
from testbed.cgroups import joining
from testbed.daemon import Daemon
from testbed.waiting import SLOWDOWN

Argv = Sequence[str | Path]
SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def entering(pid: int) -> list[str]:
    """A prefix that runs a command in the namespaces of `pid`, apart from its PID namespace."""
    shared = ["--net", "--mount", "--uts", "--ipc", "--cgroup"]
    clocks = f"--time=/proc/{pid}/ns/time_for_children"
    return ["nsenter", f"--target={pid}", "--no-fork", *shared, clocks]


def spawning_beside(pid: int) -> Callable[..., "subprocess.Popen[str]"]:
    """A `Popen` whose processes are born into the PID namespace of `pid`."""

    def spawn(argv: Argv, **options: Any) -> "subprocess.Popen[str]":
        with syscalls.children_beside(pid):
            return subprocess.Popen(argv, env={"PATH": SYSTEM_PATH}, umask=0o022, **options)

    return spawn


@dataclass
class Host:
    name: str
    pid: int
    """Of an idle process that keeps the host's namespaces alive."""
    cgroups: Sequence[Path]
    homes: Path
    search_path: str
    spawn: Callable[..., "subprocess.Popen[str]"]
    daemons: dict[str, Daemon] = field(default_factory=dict)

    @property
    def agent(self) -> Daemon:
        """The host's site agent, to stop, kill, start or restart."""
        return self.daemons["agent"]

    def path(self, inside: str | Path) -> Path:
        """Where the caller finds a file that is private to this host, such as one in /run."""
        return Path(f"/proc/{self.pid}/root/{inside}")

    def crash(self) -> None:
        """End all its processes, none of which sees another end. It must have its own cgroups."""
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for members in self.cgroups[0].rglob("cgroup.procs"):
                with contextlib.suppress(FileNotFoundError):  # its last member has ended
                    for pid in set(map(int, members.read_text().split())) - {self.pid}:
                        with contextlib.suppress(ProcessLookupError):
                            os.kill(pid, number)

    @staticmethod
    def pid_of(process: "subprocess.Popen[Any]") -> int:
        """The pid by which the site knows a process from `popen`."""
        return Host.inner_pid(process.pid)

    @staticmethod
    def inner_pid(pid: int) -> int:
        status = Path(f"/proc/{pid}/status").read_text()
        return int(status.partition("\nNSpid:")[2].splitlines()[0].split()[-1])

    def popen(
        self,
        argv: Argv,
        *,
        user: str = "root",
        cwd: str | Path | None = None,
        env: Mapping[str, str] | None = None,
        **options: Any,
    ) -> "subprocess.Popen[str]":
        """Start a command, by default in the user's home, with `env` added to a login's variables.

        `options` go to `subprocess.Popen`; streams are text unless they say otherwise.
        """
        home = self.homes / user
        login = {"PATH": self.search_path, "HOME": home, "USER": user, "LOGNAME": user}
        variables = login | {"LANG": "C.UTF-8", "SHELL": "/bin/bash"} | dict(env or {})
        command = [
            *joining(self.cgroups),
            *entering(self.pid),
            *("setpriv", f"--reuid={user}", f"--regid={user}", "--init-groups"),
            *("env", "--ignore-environment", f"--chdir={cwd or home}"),
            *(f"{name}={value}" for name, value in variables.items()),
            *argv,
        ]
        defaults = {"stdin": subprocess.DEVNULL, "text": True, "start_new_session": True}
        return self.spawn(command, **(defaults | options))

    def run(
        self,
        argv: Argv,
        *,
        user: str = "root",
        cwd: str | Path | None = None,
        env: Mapping[str, str] | None = None,
        input: str = "",
        check: bool = True,
        timeout: float = 120,
    ) -> "subprocess.CompletedProcess[str]":
        """Run a command to its end and capture its output."""
        pipes: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        with self.popen(argv, user=user, cwd=cwd, env=env, errors="replace", **pipes) as process:
            try:
                stdout, stderr = process.communicate(input, SLOWDOWN * timeout)
            finally:
                process.kill()
        if check and process.returncode:
            error = subprocess.CalledProcessError(process.returncode, argv, stdout, stderr)
            error.add_note(stderr)
            raise error
        return subprocess.CompletedProcess(argv, process.returncode, stdout, stderr)

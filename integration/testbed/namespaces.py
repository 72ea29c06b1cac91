"""Hosts with ordinary users and site agents, and no scheduler.

A site has its own network (loopback only), PID and mount namespaces, and its own /etc. Its hosts
share those and the state folder. Each has its own name, /run, /var/log, /dev/shm, IPC objects
and clocks.
"""

import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, Self

from testbed import cgroups, switch, users
from testbed.daemon import Daemon
from testbed.host import SYSTEM_PATH, Argv, Host, entering, spawning_beside

_DOOR = "/run/reprise/door"
_HOURS_BETWEEN_CLOCKS = 7

_SUPERVISE = """
import pathlib, sys
sys.path.insert(0, sys.argv[1])
from testbed import supervisor
supervisor.main(pathlib.Path(sys.argv[2]), keep=sys.argv[3] == "True")
"""

# The overlay's upper layer is a tmpfs because the state folder may itself be on an overlay.
# With 127.0.0.1 alone, getaddrinfo(AI_ADDRCONFIG) concludes that there is no IPv4.
_PREPARE_SITE = """
mount -t proc proc /proc
ip link set lo up
ip address add 127.0.0.2/8 dev lo
mkdir overlay config
mount -t tmpfs tmpfs overlay
mkdir overlay/upper overlay/work
mount -t overlay -o "lowerdir=/etc,upperdir=$PWD/overlay/upper,workdir=$PWD/overlay/work" etc /etc
mkdir -p /etc/reprise
mount --bind config /etc/reprise
rm -f /etc/hosts
echo 127.0.0.1 localhost >/etc/hosts
"""

_PREPARE_HOST = """
echo {name} >/proc/sys/kernel/hostname
echo {address} {name} >>/etc/hosts
mount -t tmpfs -o mode=755 tmpfs /run
mount -t tmpfs -o mode=755 tmpfs /var/log
mount -t tmpfs tmpfs /dev/shm
mknod -m 666 /run/fuse c 10 229  # As udev leaves it.
[ ! -e /dev/fuse ] || mount --bind /run/fuse /dev/fuse
"""


class Site:
    """A context manager; everything in the site ends with it, or with the calling process.

    `reprise` is the executable, which every user must be able to run; with None there are no
    agents. `agent_config` is appended to the configuration that `reprise agent init` writes.
    `keep` leaves the state folder, with its logs, behind.
    """

    state: Path
    """The folder that all hosts share. It has the same path inside and outside."""

    def __init__(
        self,
        reprise: Path | None = None,
        *,
        agent_config: str = "",
        agent_env: Mapping[str, str] | None = None,
        keep: bool = False,
    ) -> None:
        self.hosts: dict[str, Host] = {}
        self._reprise = reprise
        self._agent_config = agent_config
        self._agent_env = agent_env
        self._keep = keep
        self._processes: list[subprocess.Popen[str]] = []

    @property
    def store(self) -> Path:
        return self.state / "store"

    @property
    def config(self) -> Path:
        """The folder that the hosts know as /etc/reprise."""
        return self.state / "config"

    @property
    def logs(self) -> Path:
        return self.state / "logs"

    def home(self, user: str) -> Path:
        return self.state / "home" / user

    def __enter__(self) -> Self:
        if os.geteuid() != 0:
            raise RuntimeError("The testbed makes namespaces and users, so it must run as root.")
        self.state = Path(tempfile.mkdtemp(prefix="reprise-testbed-", dir="/var/tmp"))
        self.state.chmod(0o755)
        package_parent = Path(__file__).parents[1]
        self._supervisor = subprocess.Popen(
            [sys.executable, "-c", _SUPERVISE, package_parent, self.state, str(self._keep)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        umask = os.umask(0o022)
        try:
            self._bring_up()
        except BaseException:
            self.__exit__()
            raise
        finally:
            os.umask(umask)
        return self

    def __exit__(self, *_: object) -> None:
        assert self._supervisor.stdin
        self._supervisor.stdin.close()
        # The namespace's init cannot finish dying until our children in it are reaped.
        for process in self._processes:
            process.wait(60)
        if self._supervisor.wait(90):
            raise RuntimeError(f"{self.state.name} was not cleaned up")

    def add_host(self, name: str, *, own_cgroups: bool = False, own_network: bool = False) -> Host:
        """Boot a host, and its agent. With `own_cgroups` it sees a subtree as the whole tree."""
        groups = cgroups.create(self.state.name, name) if own_cgroups else {}
        number = len(self.hosts)
        address = switch.address_of(number) if own_network else "127.0.0.1"
        script = _PREPARE_HOST.format(name=shlex.quote(name), address=address)
        for mount, group in groups.items():
            script += shlex.join(["mount", "--bind", str(group), str(mount)]) + "\n"
        offset = (len(self.hosts) + 1) * _HOURS_BETWEEN_CLOCKS * 3600
        prefix = [
            *cgroups.joining([*groups.values()]),
            *entering(self._namespaces),
            *cgroups.rooted_at([*groups.values()]),
            *("unshare", "--mount", "--uts", "--ipc"),
            *(["--net"] if own_network else []),
            *("--time", f"--monotonic={offset}", f"--boottime={offset}"),
            # Until Linux 6.2, exec leaves a process outside, where it cannot vfork.
            *("nsenter", "--no-fork", "--time=/proc/self/ns/time_for_children"),
        ]
        host = Host(
            name=name,
            pid=self._hold(prefix, script),
            cgroups=[*groups.values()],
            homes=self.state / "home",
            search_path=f"{self._reprise.parent}:{SYSTEM_PATH}" if self._reprise else SYSTEM_PATH,
            spawn=self._spawn,
        )
        self.hosts[name] = host
        if own_network:
            plug = switch.plug_script(number, Host.inner_pid(host.pid))
            if self._spawn([*entering(self._namespaces), "sh", "-ec", plug]).wait():
                raise RuntimeError(f"The testbed could not connect {name}.")
            host.run(["sh", "-ec", switch.configure_script(number)])
        if self._reprise:
            self._add_agent(host, self._reprise).start()
        return host

    def _bring_up(self) -> None:
        assert self._supervisor.stdout
        with self._supervisor.stdout as announcement:
            if not (line := announcement.readline()):
                raise RuntimeError("The testbed could not make a PID namespace.")
        self.init_pid = int(line)
        self.logs.mkdir()
        self.home("root").mkdir(parents=True)
        script = f"cd {shlex.quote(str(self.state))}{_PREPARE_SITE}"
        self._namespaces = self._hold(["unshare", "--net", "--mount", "--uts", "--ipc"], script)
        users.create(self.state / "home", Path(f"/proc/{self._namespaces}/root/etc"))

    def _mount(self, source: Path, target: Path) -> None:
        """For the hosts that are added from now on."""
        mount = self._spawn([*entering(self._namespaces), "mount", "--bind", source, target])
        if mount.wait():
            raise RuntimeError(f"The testbed could not mount {source} on {target}.")

    def _add_agent(self, host: Host, reprise: Path) -> Daemon:
        if len(self.hosts) == 1:
            host.run([reprise, "agent", "init", "--store", self.store], env=self._agent_env)
            with (self.config / "reprise.toml").open("a") as config:
                config.write(f"\n{self._agent_config}\n")

        def launch(log: IO[str]) -> "subprocess.Popen[str]":
            host.path(_DOOR).unlink(missing_ok=True)  # a killed agent's would pass for readiness
            return host.popen([reprise, "agent"], env=self._agent_env, stdout=log, stderr=log)

        log = self.logs / f"{host.name}-agent.log"
        host.daemons["agent"] = Daemon(launch, host.path(_DOOR).is_socket, log)
        return host.agent

    def _add_daemon(self, host: Host, argv: Sequence[str], ready: Callable[[], object]) -> Daemon:
        host.daemons[argv[0]] = Daemon(
            lambda log: host.popen(argv, stdout=log, stderr=log),
            ready,
            self.logs / f"{host.name}-{argv[0]}.log",
        )
        return host.daemons[argv[0]]

    def _hold(self, prefix: Argv, script: str) -> int:
        """Run `script` in the namespaces that `prefix` makes, and leave a process in them."""
        process = self._spawn(
            [*prefix, "sh", "-ec", f"{script}\ncd /; echo ready; exec sleep infinity >&- 2>&-"],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        assert process.stdout
        with process.stdout as output:
            said = output.read()
        if not said.endswith("ready\n"):
            raise RuntimeError(f"The testbed could not prepare its namespaces:\n{said}")
        return process.pid

    def _spawn(self, argv: Argv, **options: Any) -> "subprocess.Popen[str]":
        process = spawning_beside(self.init_pid)(argv, **options)
        self._processes.append(process)
        return process

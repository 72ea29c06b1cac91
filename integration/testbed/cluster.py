"""A real Slurm on a site: the controller on `login`, and the nodes `n1` and `n2`."""

import re
import shutil
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from testbed import cgroups, slurm_config
from testbed.host import SYSTEM_PATH, Host
from testbed.namespaces import Site
from testbed.waiting import wait_until

_PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "ip")
_FIELD = re.compile(r"(?:^|\s+)([A-Z][\w:/]*)=")


class Cluster(Site):
    """`slurm_conf` is appended to slurm.conf, where the last value of a key wins.

    `nodes` adds to each node's line, and `files` to the folder of slurm.conf. `accounting` starts
    slurmdbd and its database. `release` is a folder from unpack_slurm.sh, whose Slurm is used
    instead of the system's. With `own_networks` each host has a network namespace and a /tmp of its
    own, and there is a third node, `n3`.
    """

    def __init__(
        self,
        reprise: Path | None = None,
        *,
        slurm_conf: str = "",
        nodes: Mapping[str, str] | None = None,
        files: Mapping[str, str] | None = None,
        accounting: bool = False,
        own_networks: bool = False,
        release: Path | None = None,
        agent_config: str = "",
        agent_env: Mapping[str, str] | None = None,
        keep: bool = False,
    ) -> None:
        if missing := [name for name in _PROGRAMS if not shutil.which(name, path=SYSTEM_PATH)]:
            raise RuntimeError(
                f"The testbed needs {', '.join(missing)}: apt-get install --no-install-recommends "
                "slurmd slurmctld slurm-client munge iproute2"
            )
        cgroups.require()
        super().__init__(reprise, agent_config=agent_config, agent_env=agent_env, keep=keep)
        self._slurm_conf = slurm_conf + (f"\nPluginDir={release}/plugins" if release else "")
        names = (*slurm_config.NODES, *[slurm_config.SPARE] * own_networks)
        self._node_settings = dict.fromkeys(names, "") | dict(nodes or {})
        self._own_networks = own_networks
        self._files = files or {}
        self._accounting = accounting
        self._release = release

    @property
    def login(self) -> Host:
        return self.hosts["login"]

    @property
    def nodes(self) -> list[Host]:
        return [self.hosts[name] for name in self._node_settings]

    def sbatch(
        self,
        script: str,
        *args: str,
        user: str = "alice",
        cwd: str | Path | None = None,
        env: Mapping[str, str] | None = None,
    ) -> str:
        """Submit a script, which is bash unless it says otherwise. Returns the job's id."""
        text = script if script.startswith("#!") else f"#!/bin/bash\n{script}"
        argv = ["sbatch", "--parsable", *args]
        return self.login.run(argv, user=user, cwd=cwd, env=env, input=text).stdout.strip()

    def job(self, job_id: str) -> dict[str, str]:
        """The fields of `scontrol show job`. Free text that looks like a field can mislead it."""
        shown = self.login.run(["scontrol", "show", "job", job_id]).stdout.strip()
        _, *parts = _FIELD.split(shown)
        return dict(zip(parts[::2], parts[1::2], strict=True))

    def wait_for_state(self, job_id: str, *states: str, timeout: float = 60) -> dict[str, str]:
        """Wait until the job is in one of `states`, and return its fields."""
        return wait_until(
            lambda: fields if (fields := self.job(job_id))["JobState"] in states else None,
            timeout,
            f"job {job_id} to be {' or '.join(states)}",
        )

    def _bring_up(self) -> None:
        super()._bring_up()
        for program in self._release.glob("programs/*") if self._release else ():
            if installed := shutil.which(program.name, path=SYSTEM_PATH):
                self._mount(program, Path(installed))
        self.add_host("login", own_network=self._own_networks)
        for name in self._node_settings:
            node = self.add_host(name, own_cgroups=True, own_network=self._own_networks)
            if self._own_networks:
                node.run(["mount", "-t", "tmpfs", "tmpfs", "/tmp"])
        folder = self.state / "slurm"
        etc = self.login.path("/etc/slurm")
        slurm_config.write(etc, folder, self.logs, self._slurm_conf, self._node_settings)
        for name, text in self._files.items():
            (etc / name).write_text(text.format(state=self.state))

        munge = folder / "munge"
        files = [f"--{name}-file={munge / name}" for name in ("key", "pid", "seed")]
        munged = ["munged", "--foreground", f"--socket={munge / 'socket'}", *files]
        self._add_daemon(self.login, munged, (munge / "socket").exists).start()
        if self._accounting:
            self._start_accounting(etc, folder)
        self._add_daemon(self.login, ["slurmctld", "-D"], self._controller_answers).start()
        slurmds = [
            self._add_daemon(node, ["slurmd", "-D", "-N", node.name], partial(self._is_up, node))
            for node in self.nodes
        ]
        for slurmd in slurmds:
            slurmd.start(wait=False)
        for slurmd in slurmds:
            slurmd.wait_ready()

    def _start_accounting(self, etc: Path, folder: Path) -> None:
        slurm_config.add_accounting(etc, folder, self._release)
        database = [
            *("mariadbd", "--no-defaults", "--user=root", f"--datadir={folder}/database"),
            *(f"--socket={folder}/database/socket", "--bind-address=127.0.0.1"),
            *("--skip-grant-tables", "--innodb-log-file-size=16M"),
            "--innodb-flush-log-at-trx-commit=0",
        ]
        self._add_daemon(self.login, database, partial(self._listens, 3306)).start()
        self._add_daemon(self.login, ["slurmdbd", "-D"], partial(self._listens, 6819)).start()

    def _listens(self, port: int) -> bool:
        return bool(self.login.run(["ss", "-Hltn", f"sport = {port}"]).stdout)

    def _controller_answers(self) -> bool:
        return self.login.run(["scontrol", "ping"], check=False).stdout.rstrip().endswith("UP")

    def _is_up(self, node: Host) -> bool:
        shown = self.login.run(["sinfo", "--noheader", f"--nodes={node.name}", "--format=%t"])
        return shown.stdout.strip() in ("idle", "mix", "alloc")

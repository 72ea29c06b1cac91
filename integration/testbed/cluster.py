"""A real Slurm on a site: the controller on `login`, and the nodes `n1` and `n2`."""

import re
import shutil
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from testbed import cgroups, slurm_config
from testbed.host import Host
from testbed.namespaces import SYSTEM_PATH, Site
from testbed.waiting import wait_until

_PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "ip")
_FIELD = re.compile(r"(?:^|\s+)([A-Z][\w:/]*)=")


class Cluster(Site):
    """`slurm_conf` is appended to slurm.conf, where the last value of a key wins."""

    def __init__(
        self,
        reprise: Path | None = None,
        *,
        slurm_conf: str = "",
        agent_config: str = "",
        agent_env: Mapping[str, str] | None = None,
        keep: bool = False,
    ) -> None:
        if missing := [name for name in _PROGRAMS if not shutil.which(name, path=SYSTEM_PATH)]:
            raise RuntimeError(
                f"The testbed needs {', '.join(missing)}: apt-get install --no-install-recommends "
                "slurmd slurmctld slurm-client munge iproute2"
            )
        cgroups.require_v1()
        super().__init__(reprise, agent_config=agent_config, agent_env=agent_env, keep=keep)
        self._slurm_conf = slurm_conf

    @property
    def login(self) -> Host:
        return self.hosts["login"]

    @property
    def nodes(self) -> list[Host]:
        return [self.hosts[name] for name in slurm_config.NODES]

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
        self.add_host("login")
        for name in slurm_config.NODES:
            self.add_host(name, own_cgroups=True)
        folder = self.state / "slurm"
        slurm_config.write(self.login.path("/etc/slurm"), folder, self.logs, self._slurm_conf)

        munge = folder / "munge"
        files = [f"--{name}-file={munge / name}" for name in ("key", "pid", "seed")]
        munged = ["munged", "--foreground", f"--socket={munge / 'socket'}", *files]
        self._add_daemon(self.login, munged, (munge / "socket").exists).start()
        self._add_daemon(self.login, ["slurmctld", "-D"], self._controller_answers).start()
        slurmds = [
            self._add_daemon(node, ["slurmd", "-D", "-N", node.name], partial(self._is_up, node))
            for node in self.nodes
        ]
        for slurmd in slurmds:
            slurmd.start(wait=False)
        for slurmd in slurmds:
            slurmd.wait_ready()

    def _controller_answers(self) -> bool:
        return self.login.run(["scontrol", "ping"], check=False).stdout.rstrip().endswith("UP")

    def _is_up(self, node: Host) -> bool:
        shown = self.login.run(["sinfo", "--noheader", f"--nodes={node.name}", "--format=%t"])
        return shown.stdout.strip() in ("idle", "mix", "alloc")

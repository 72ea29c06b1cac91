"""What a site's configuration means for one job."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from reprise_proto.errors import RepriseError
from reprise_proto.units import parse_duration
from reprise_shim.slurm.commands import Commands
from reprise_shim.slurm.record import Job

_SHORTEST_POLL = 5.0
_LONGEST_POLL = 60.0
_BLIND_POLL = 10.0


@dataclass(frozen=True)
class Policy:
    requeues_by_default: bool
    hides_jobs: bool
    appends_by_default: bool
    grace: int | None
    """The seconds between a preemption and the job's end. 0 without preemption; None if hidden."""

    mpi_default: str = "none"

    @classmethod
    def read(cls, command: Commands, job: Job) -> "Policy":
        config = configuration(command("scontrol", "show", "config"))
        return cls(
            requeues_by_default=config.get("JobRequeue") not in ("0", "no"),
            hides_jobs="jobs" in config.get("PrivateData", "").split(","),
            appends_by_default=config.get("JobFileAppend") in ("1", "yes"),
            grace=_grace(command, config.get("PreemptType", ""), job),
            mpi_default=mpi_default(config),
        )

    @property
    def poll_seconds(self) -> float:
        """Only a grace time needs frequent polls: it begins unannounced, and is soon over."""
        if self.grace is None:
            return _BLIND_POLL
        return (
            min(max(self.grace / 4, _SHORTEST_POLL), _LONGEST_POLL) if self.grace else _LONGEST_POLL
        )


def configuration(shown: str) -> dict[str, str]:
    """From `scontrol show config`."""
    lines = re.findall(r"^(\w+)\s*= (.*)$", shown, re.M)
    return {key: value.strip().lower() for key, value in lines}


def mpi_default(config: Mapping[str, str]) -> str:
    return config.get("MpiDefault", "none").replace("(null)", "none")


def _grace(command: Commands, preemption: str, job: Job) -> int | None:
    try:
        if preemption.endswith("qos"):  # Only slurmdbd tells, and a node may not reach it.
            shown = command.briefly("sacctmgr", "-nP", "show", "qos", job.qos, "format=GraceTime")
            return round(parse_duration(shown))
        if preemption.endswith("partition_prio"):
            shown = command.briefly("scontrol", "--all", "show", "partition", job.partition)
            found = re.search(r"\bGraceTime=(\d+)", shown)
            return int(found[1]) if found else None
    except (RepriseError, ValueError):
        return None
    return 0

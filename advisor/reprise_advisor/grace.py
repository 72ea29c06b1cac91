"""The grace period that a job needs, and the schedulers' settings that give it."""

import math
import re
from dataclasses import dataclass

from reprise_proto.errors import Cause, RepriseError

_COUNT = re.compile(r"([0-9]{1,15}(?:\.[0-9]{1,9})?(?:e[0-9]{1,2})?) ?([kmbgt]?)", re.A)
_SCALES = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9, "t": 1e12}
_LONGEST_SLURM_SECONDS = 65533
_LONGEST_SECONDS = 10 * 365 * 86400


@dataclass(frozen=True)
class Terms:
    """Bytes, bytes per second and seconds."""

    model_size: float
    optimizer_multiplier: float
    nodes: int
    node_bandwidth: float
    store_bandwidth: float | None
    contention: float
    drain: float
    barrier: float
    cleanup: float

    @property
    def checkpoint_size(self) -> float:
        return self.model_size * (1 + self.optimizer_multiplier)

    @property
    def bandwidth(self) -> float:
        """Of one node, while all of them write."""
        return min(self.node_bandwidth, (self.store_bandwidth or math.inf) / self.nodes)

    @property
    def write(self) -> float:
        return self.checkpoint_size / self.nodes / self.bandwidth / self.contention

    @property
    def grace(self) -> int:
        """Rounded up, but not for the last bit of a float."""
        seconds = self.write + self.drain + self.barrier + self.cleanup
        if seconds > _LONGEST_SECONDS:
            raise RepriseError(
                "that checkpoint would take more than ten years.",
                "Check the units: a bare number is bytes, or bytes per second.",
                Cause.INVALID_ARGUMENT,
            )
        return max(1, math.ceil(round(seconds, 6)))


def settings_for(grace: int) -> dict[str, dict[str, int | str]]:
    slurm = min(grace, _LONGEST_SLURM_SECONDS)
    return {
        "kubernetes": {"terminationGracePeriodSeconds": grace},
        "slurm": {
            "KillWait": slurm,
            "GraceTime": grace,
            "OverTimeLimit": math.ceil(grace / 60),  # Minutes.
            "signal": f"B:USR1@{slurm}",
        },
        "reprise": {"grace": f"{grace}s"},
    }


def exceeds_slurm(grace: int) -> bool:
    return grace > _LONGEST_SLURM_SECONDS


def parse_count(text: str) -> float:
    """70B, 1.5b, 350M or 7e9."""
    match = _COUNT.fullmatch(" ".join(text.lower().split()))
    if match is None:
        raise ValueError("expected a count such as 70B or 350M")
    return float(match[1]) * _SCALES[match[2]]

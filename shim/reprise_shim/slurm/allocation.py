"""Telling a restored script about its new allocation.

A process keeps the environment that it was checkpointed with. So each run writes the allocation's
variables to a file, and makes a stamp whose name is one of them. A process whose stamp is gone has
been restored: it takes the new value of each variable that the script has not changed itself.
So does one that has come from another node.
Bash does that in `follow.bash`, and the stand-in `srun` here.
"""

import os
import shlex
from collections.abc import Mapping
from pathlib import Path

FOLDER = "_REPRISE_FOLDER"
JOB = "_REPRISE_SLURM_JOB"
_KNOWN = "_REPRISE_ALLOCATION"
_STAMP = "_REPRISE_STAMP"
GPU_LISTS = (
    "CUDA_VISIBLE_DEVICES",
    "GPU_DEVICE_ORDINAL",
    "ROCR_VISIBLE_DEVICES",
    "ZE_AFFINITY_MASK",
)
OF_A_NODE = (*GPU_LISTS, "SLURM_GPUS_ON_NODE", "SLURM_JOB_GPUS")
_LAYOUT = (
    *("SLURM_JOB_NODELIST", "SLURM_NODELIST", "SLURMD_NODENAME", "SLURM_JOB_CPUS_PER_NODE"),
    *("SLURM_CPUS_ON_NODE", "SLURM_TASKS_PER_NODE"),
)
"""The parts of a job that spans nodes keep their first names, and so these their first values."""


def told(variables: Mapping[str, str]) -> dict[str, str]:
    """Those that describe the allocation."""
    return {
        name: value
        for name, value in variables.items()
        if name.isidentifier() and (name.startswith("SLURM") or name in GPU_LISTS)
    }


def publish(folder: Path, variables: Mapping[str, str], spans_nodes: bool) -> dict[str, str]:
    """Returns what to add to the environment of a script that starts now."""
    stamp = folder / f"stamp-{os.urandom(4).hex()}"
    stamp.touch()
    own = {_STAMP: str(stamp), JOB: variables["SLURM_JOB_ID"]}
    changing = {n: v for n, v in told(variables).items() if not (spans_nodes and n in _LAYOUT)}
    text = shlex.join(f"{name}={value}" for name, value in (changing | own).items())
    (folder / "allocation").write_bytes(os.fsencode(text))
    return own | {FOLDER: str(folder), _KNOWN: text}


def devices(listed: str) -> list[str]:
    return [device for device in listed.split(",") if device not in ("", "NoDevFiles")]


def is_within(variables: Mapping[str, str]) -> bool:
    """Whether they are those of a script under `reprise sbatch`, and not of a job it submitted."""
    return JOB in variables and variables[JOB] == variables.get("SLURM_JOB_ID")


def followed(variables: Mapping[str, str]) -> dict[str, str]:
    if os.path.exists(variables[_STAMP]):
        return dict(variables)
    text = os.fsdecode(Path(variables[FOLDER], "allocation").read_bytes())
    old, new = _parsed(variables[_KNOWN]), _parsed(text)
    changed = {name for name, value in old.items() if variables.get(name) != value}
    kept = {name: value for name, value in variables.items() if name not in old or name in changed}
    return {name: new[name] for name in new.keys() - changed} | kept | {_KNOWN: text}


def _parsed(text: str) -> dict[str, str]:
    entries = (word.partition("=") for word in shlex.split(text))
    return {name: value for name, _, value in entries}

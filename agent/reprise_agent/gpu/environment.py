"""CUDA_VISIBLE_DEVICES as a job's processes were started with it. A restore does not update it."""

import contextlib

from reprise_agent.gpu.allocation import VARIABLE, entries
from reprise_core.linux import processes

# Under `reprise sbatch`, bash and the stand-in srun take up each new allocation's variables.
_FOLLOWED = "_REPRISE_ALLOCATION"
_SRUN = b"reprise_shim.slurm.srun"


def at_launch(pids: list[int]) -> str | None:
    """That of the job's root, which is the first of `pids`."""
    return _environment(pids[0]).get(VARIABLE) if pids else None


def remembered(pids: list[int]) -> str:
    """Every GPU that a CUDA process started after a restore might be told to use."""
    if pids and _FOLLOWED in _environment(pids[0]):
        values = [_environment(pid).get(VARIABLE) for pid in pids[1:] if not _follows(pid)]
    else:
        values = [at_launch(pids)]
    return ",".join(dict.fromkeys(entry for value in values for entry in entries(value or "")))


def _follows(pid: int) -> bool:
    with contextlib.suppress(PermissionError):
        return processes.program(pid) == "bash" or _SRUN in b"\0".join(processes.command(pid)[1])
    return False


def _environment(pid: int) -> dict[str, str]:
    pairs = processes.environment(pid).items()
    return {name.decode(errors="replace"): value.decode(errors="replace") for name, value in pairs}

"""`sbatch --signal`, for a script that is checkpointed whole.

Slurm sends it to the job's steps, or with `B:` to the script. The stand-in srun's tasks are no
steps of Slurm's, so the shim is told of it at submission.
"""

import re
import signal

from reprise_core.linux import processes
from reprise_shim.scheduler import AskedSignal

VARIABLE = "_REPRISE_ASKED_SIGNAL"
"""The job's id, a space, and the option's value."""

_FORM = re.compile(r"(?:([RB]{1,2}):)?(\w{1,9})(?:@([0-9]{1,5}))?", re.I | re.A)
_USUAL_SECONDS = 60
_SRUN = b"reprise_shim.slurm.srun"


def parse(text: str) -> AskedSignal | None:
    """None for what `sbatch` refuses."""
    if not (found := _FORM.fullmatch(text)):
        return None
    flags, name, seconds = (part.upper() for part in found.groups(""))
    number = signal.Signals.__members__.get(f"SIG{name.removeprefix('SIG')}", 0)
    number = int(name) if name.isdecimal() else number
    return AskedSignal(number, int(seconds or _USUAL_SECONDS), "B" not in flags) if number else None


def sruns_below(pid: int) -> list[int]:
    """Each passes a signal on to its tasks, on every node."""
    return [
        found
        for child in processes.children(pid)
        for found in ([child] if _SRUN in processes.command(child)[1] else sruns_below(child))
    ]

"""The other nodes of a script that is checkpointed whole. Each runs one part of the job.

Slurm's own `srun` starts them beside the script's shim, and so outside all that is checkpointed.
The module's name stays, since a shim from before an upgrade starts it by that name.
"""

import contextlib
import json
import os
import re
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from reprise_proto.errors import EXIT_REFUSED, EXIT_STOPPED, RepriseError
from reprise_shim import job_env
from reprise_shim import run as shim
from reprise_shim.relay import write_all
from reprise_shim.reporter import Reporter
from reprise_shim.slurm import allocation, flags, nodes, script_dir
from reprise_shim.slurm.courier import TOKEN

_SCRIPTS = "_REPRISE_SCRIPTS_ALLOCATION"
_END_SECONDS = 30
_ROUTINE = re.compile(rb"srun: (Job step aborted|.*: Terminated)|.*\*\*\* STEP .* CANCELLED")


class _PartReporter(Reporter):
    """Leaves to the script's part what is true of all."""

    def __call__(self, text: str, event: str = "notice", **facts: object) -> None:
        if event not in ("started", "continued", "stopped"):
            super().__call__(text and f"on {os.environ['SLURMD_NODENAME']}: {text}", event, **facts)


@contextlib.contextmanager
def started(count: int, folder: Path, options: Sequence[str]) -> Iterator[None]:
    """The parts from 1 of `count`. `options` are Reprise's, with the job's name."""
    token = os.urandom(16).hex()
    added = {TOKEN: token, _SCRIPTS: json.dumps(allocation.told(job_env.job_variables()))}
    argv = [sys.executable, "-I", "-m", __name__, folder.name, str(count), *options]
    elsewhere = (f"--exclude={os.environ['SLURMD_NODENAME']}", "--input=none")
    srun = nodes.start_on(count - 1, elsewhere, argv, added)
    job_env.export({TOKEN: token})

    def relay() -> None:
        """If srun had the job's output open, a restore would take it for another writer."""
        for line in srun.stderr or ():
            if not _ROUTINE.match(line):
                write_all(2, line)

    relaying = threading.Thread(target=relay, daemon=True)
    relaying.start()
    try:
        yield
        with contextlib.suppress(subprocess.TimeoutExpired):
            srun.wait(_END_SECONDS)
    finally:
        srun.kill()
        relaying.join(_END_SECONDS)


def _take_part(folder_name: str, count: str, words: Sequence[str]) -> int:
    part = f"--part={int(os.environ['SLURM_PROCID']) + 1}/{count}"
    settings = flags.settings_of(flags.SBATCH.split([*words, part])[0])
    settings = settings.replace(slice=None)  # The script's part looks for all.
    with script_dir.created(folder_name, settings.name or "", os.environ["SLURM_JOB_ID"]) as folder:
        script_dir.populate(folder, _as_for_script(job_env.job_variables()), spans_nodes=True)
        status = shim.run(
            settings, [str(folder / script_dir.REMOTE_EXEC)], _PartReporter(settings.as_json)
        )
    return 0 if status == EXIT_STOPPED else status  # srun would call it an error.


def _as_for_script(variables: Mapping[str, str]) -> dict[str, str]:
    """The allocation as a script on this node would see it, and not as this step does."""
    scripts: dict[str, str] = json.loads(variables[_SCRIPTS])
    own = {name: variables[name] for name in allocation.OF_A_NODE if name in variables}
    return {
        name: value for name, value in scripts.items() if name not in allocation.OF_A_NODE
    } | own


if __name__ == "__main__":
    try:
        sys.exit(_take_part(sys.argv[1], sys.argv[2], sys.argv[3:]))
    except RepriseError as error:
        _PartReporter()(str(error))
        sys.exit(EXIT_REFUSED)

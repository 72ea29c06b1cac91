"""The folder that a script runs from, with its stand-ins.

Slurm's copy of the script is deleted with the allocation, and an interpreter keeps its script open.
So each run makes this folder anew on each node, with the same path and the same files.
"""

import contextlib
import fcntl
import hashlib
import os
import shlex
import shutil
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from reprise_core.settings import Settings
from reprise_proto.errors import RepriseError
from reprise_shim import job_env
from reprise_shim.connection import private_folder
from reprise_shim.slurm import allocation
from reprise_shim.slurm.programs import slurms_own

REMOTE_EXEC = "courier"
"""Its path begins a job's recorded command, so the name stays."""

# The user's BASH_ENV is how Lmod defines `module`.
_ENTER = """\
[[ ${BASH_ENV-} == */reprise-nested.bash ]] || export _REPRISE_BASH_ENV=${BASH_ENV-}
export BASH_ENV=$_REPRISE_FOLDER/reprise-nested.bash
. "$_REPRISE_FOLDER/follow.bash"
"""
_NESTED = """\
[[ ! -r ${_REPRISE_BASH_ENV-} ]] || . "$_REPRISE_BASH_ENV"
. "${BASH_SOURCE[0]%/*}/follow.bash"
"""
# A process with a list of GPUs in its variables would tie a checkpoint to their numbers.
_PYTHON = """\
#!/bin/bash
for name in ${{!LD_@}} ${{!CUDA_VISIBLE_DEVICES@}} ${{!MALLOC_ARENA_MAX@}}; do
    export "_REPRISE_JOB_$name=${{!name}}"
    unset "$name"
done
[[ ! $REPRISE_LD_LIBRARY_PATH ]] || export LD_LIBRARY_PATH=$REPRISE_LD_LIBRARY_PATH
_REPRISE_IGNORED_SIGNALS=0 exec {python} -I -m reprise_shim.slurm.{module} "$@"
"""
# Scripts find their own folder by this field, since $0 is a copy under plain `sbatch` too.
_SCONTROL = """\
#!/bin/bash
[[ " $* " == *" show job"*[\\ =]@({ids})" "* ]] || exec {scontrol} "$@"
shown=$({scontrol} "$@") || exit
field={field}
printf '%s\\n' "${{shown//"Command=(null)"/"$field"}}"
"""


def name_for(settings: Settings, script: bytes) -> str:
    """Another submission may continue the job by its name, and the script must be where it was."""
    known_as = os.fsencode(f"{settings.store_location} {settings.name}")
    return "slurm-" + hashlib.blake2s(known_as + b"\0" + script, digest_size=6).hexdigest()


@contextlib.contextmanager
def created(folder_name: str, name: str, job_id: str) -> Iterator[Path]:
    """With a place for stand-ins, which leads the job's PATH."""
    folder = private_folder() / folder_name
    with open(folder.with_suffix(".lock"), "a+") as lock:
        lock.seek(0)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise RepriseError(
                f'"{name}" is already running on this node, as job {lock.read()}.',
                "Give this copy another --name.",
            ) from None
        lock.truncate()
        lock.write(job_id)
        lock.flush()
        shutil.rmtree(folder, ignore_errors=True)
        try:
            (folder / "bin").mkdir(parents=True)
            path = job_env.job_variables().get("PATH", os.defpath)
            job_env.export({"PATH": f"{folder}/bin:{path}"})
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            Path(lock.name).unlink(missing_ok=True)  # Slurm may have removed all of /tmp.


def write_scontrol(folder: Path, origin: str, job_id: str) -> None:
    text = _SCONTROL.format(
        ids=f"{job_id}|{os.environ['SLURM_JOB_ID']}",
        scontrol=shlex.quote(slurms_own("scontrol", os.environ)),
        field=shlex.quote(f"Command={origin}"),
    )
    write_program(folder / "bin/scontrol", os.fsencode(text))


def populate(folder: Path, variables: Mapping[str, str], *, spans_nodes: bool) -> None:
    (folder / "steps").mkdir()
    (folder / "enter.bash").write_text(_ENTER)
    (folder / "reprise-nested.bash").write_text(_NESTED)
    shutil.copy(Path(__file__).with_name("follow.bash"), folder)
    for path, module in (("bin/srun", "srun"), (REMOTE_EXEC, "courier")):
        text = _PYTHON.format(python=shlex.quote(sys.executable), module=module)
        write_program(folder / path, os.fsencode(text))
    (folder / "slots").touch()
    (folder / "slots").chmod(0o600)
    job_env.export(allocation.publish(folder, variables, spans_nodes))


def write_program(path: Path, text: bytes) -> None:
    path.write_bytes(text)
    path.chmod(0o700)

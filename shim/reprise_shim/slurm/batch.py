"""`reprise sbatch`, in the job.

Slurm's copy of the script is deleted with the allocation, and an interpreter keeps its script open.
So the script runs from a folder that each run makes anew, with the same path and the same script.
"""

import contextlib
import fcntl
import hashlib
import os
import re
import shlex
import shutil
import signal
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from reprise_agent.settings import Settings
from reprise_proto.errors import RepriseError
from reprise_shim import inheritance
from reprise_shim import run as shim
from reprise_shim.connection import private_folder
from reprise_shim.naming import default_name
from reprise_shim.slurm import allocation, flags, submission
from reprise_shim.slurm.programs import slurms_own
from reprise_shim.slurm.scheduler import Slurm
from reprise_shim.voice import Voice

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
_SRUN = """\
#!/bin/bash
for name in ${{!LD_@}}; do export "_REPRISE_JOB_$name=${{!name}}"; unset "$name"; done
[[ ! $REPRISE_LD_LIBRARY_PATH ]] || export LD_LIBRARY_PATH=$REPRISE_LD_LIBRARY_PATH
_REPRISE_IGNORED_SIGNALS=0 exec {python} -I -m reprise_shim.slurm.srun "$@"
"""
# Scripts find their own folder by this field, since $0 is a copy under plain `sbatch` too.
_SCONTROL = """\
#!/bin/bash
[[ " $* " == *" show job"*[\\ =]@({ids})" "* ]] || exec {scontrol} "$@"
shown=$({scontrol} "$@") || exit
field={field}
printf '%s\\n' "${{shown//"Command=(null)"/"$field"}}"
"""
_FIRST_COMMAND = re.compile(rb"^[ \t]*(?=[^#\s])", re.M)


def run(wrapper: Path, words: Sequence[str]) -> int:
    """`words` are the rest of the wrapper's command."""
    options, (output, origin, *arguments) = flags.SBATCH.split(words)
    settings, name = flags.settings_of(options), os.path.basename(origin)
    script = wrapper.read_bytes().partition(submission.SCRIPT_FOLLOWS)[2]
    slurm = Slurm(os.environ, settings.node_kinds, settings.agent_wait)
    if not (job := slurm.allocation()):
        raise RepriseError("this script only runs as a Slurm job.")
    if output == submission.EMPTY_OUTPUT and not (job.attempt or slurm.policy.appends_by_default):
        _empty_outputs()
    if settings.name:
        known_as = "_".join([settings.name, *job.job_id.split("_")[1:]])
    else:
        known_as = default_name([name], b"", job)
    settings = settings.model_copy(update={"name": known_as})
    interpreter = _interpreter(script)
    # Another submission may continue the job by its name, and the script must be where it was.
    with _folder(settings, script, job.job_id) as folder:
        _lead_path(folder / "bin")
        if os.path.isabs(origin):
            _tell_origin(folder / "bin", origin, job.job_id)
        if not settings.notify:
            _furnish(folder)
            interpreter, script = _following(interpreter, script)
        path = folder / "script" / name
        path.parent.mkdir()
        _write_program(path, script)
        command = [*interpreter, str(path), *arguments]
        return shim.run(settings, command, Voice(settings.as_json), slurm)


def run_plainly_if_within(settings: Settings, command: Sequence[str]) -> None:
    """A `reprise run` in a script that is checkpointed whole has nothing to add."""
    if allocation.is_within(os.environ):
        if settings.source:
            raise RepriseError(
                "--from cannot be used in a script that is checkpointed whole.",
                "Submit this script with plain sbatch.",
            )
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them.
            signal.signal(number, signal.SIG_DFL)
        try:
            os.execvpe(command[0], list(command), inheritance.job_environment())
        except OSError as error:
            raise RepriseError(f"cannot run {command[0]}: {error.strerror}.") from None


def _empty_outputs() -> None:
    for fd in (1, 2):
        with contextlib.suppress(OSError):  # Not a file.
            os.ftruncate(fd, 0)


def _interpreter(script: bytes) -> list[str]:
    """As the kernel reads the first line: a program, and at most one argument."""
    return list(map(os.fsdecode, script.partition(b"\n")[0][2:].strip().split(None, 1)))


@contextlib.contextmanager
def _folder(settings: Settings, script: bytes, job_id: str) -> Iterator[Path]:
    known_as = os.fsencode(f"{settings.store_location} {settings.name}")
    digest = hashlib.blake2s(known_as + b"\0" + script, digest_size=6).hexdigest()
    folder = private_folder() / f"slurm-{digest}"
    with open(folder.with_suffix(".lock"), "a+") as lock:
        lock.seek(0)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise RepriseError(
                f'"{settings.name}" is already running on this node, as job {lock.read()}.',
                "Give this copy another --name.",
            ) from None
        lock.truncate()
        lock.write(job_id)
        lock.flush()
        shutil.rmtree(folder, ignore_errors=True)
        try:
            folder.mkdir()
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            os.unlink(lock.name)


def _lead_path(stand_ins: Path) -> None:
    stand_ins.mkdir()
    path = inheritance.job_variables().get("PATH", os.defpath)
    inheritance.bequeath({"PATH": f"{stand_ins}:{path}"})


def _tell_origin(stand_ins: Path, origin: str, job_id: str) -> None:
    text = _SCONTROL.format(
        ids=f"{job_id}|{os.environ['SLURM_JOB_ID']}",
        scontrol=shlex.quote(slurms_own("scontrol", os.environ)),
        field=shlex.quote(f"Command={origin}"),
    )
    _write_program(stand_ins / "scontrol", os.fsencode(text))


def _furnish(folder: Path) -> None:
    (folder / "steps").mkdir()
    (folder / "enter.bash").write_text(_ENTER)
    (folder / "reprise-nested.bash").write_text(_NESTED)
    shutil.copy(Path(__file__).with_name("follow.bash"), folder)
    srun = _SRUN.format(python=shlex.quote(sys.executable))
    _write_program(folder / "bin/srun", os.fsencode(srun))
    (folder / "slots").touch()
    (folder / "slots").chmod(0o600)
    inheritance.bequeath(allocation.publish(folder, inheritance.job_variables()))


def _write_program(path: Path, text: bytes) -> None:
    path.write_bytes(text)
    path.chmod(0o700)


def _following(interpreter: list[str], script: bytes) -> tuple[list[str], bytes]:
    """A shell script is made to follow its allocation. Its lines keep their numbers."""
    program, *options = interpreter
    if os.path.basename(program) == "env" and options:
        program, *options = options[0].removeprefix("-S").split() or [program]
    shell = os.path.basename(program)
    if shell == "sh":
        is_bash = os.path.basename(os.path.realpath(shutil.which(program) or "")) == "bash"
        interpreter = ["/bin/bash", "--posix", *([] if is_bash else ["-O", "xpg_echo"]), *options]
    elif shell != "bash":
        return interpreter, script
    entry = b'[ ! -d "${_REPRISE_FOLDER-}" ] || . "$_REPRISE_FOLDER/enter.bash"; '
    return interpreter, _FIRST_COMMAND.sub(lambda _: entry, script, count=1)

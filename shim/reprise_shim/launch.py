"""Starting init, which starts the job."""

import contextlib
import fcntl
import hashlib
import json
import os
import re
import resource
import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from reprise_core import xdg
from reprise_core.linux import processes, syscalls
from reprise_core.linux.native import NATIVE, NCCL_GATE, PID_FD, UNDO_LIBRARY
from reprise_proto.errors import Cause, RepriseError
from reprise_proto.v1.agent_pb2 import RegisterResponse
from reprise_shim import job_env

DRIVER = Path("/dev/nvidiactl")
_DESCRIPTOR_PATH = re.compile(r"(?:^|=)/(?:dev|proc/self)/fd/([3-9]|\d\d+)$")


@dataclass(frozen=True)
class Unstartable:
    status: int
    why: str


def why_unstartable(command: Sequence[str]) -> Unstartable | None:
    """What a shell would say. Asked beforehand, so that a typo claims no job and drops nothing."""
    program = command[0]
    if shutil.which(program):
        return None
    if "/" not in program:
        return Unstartable(127, f"{program}: command not found.{_hint(program)}")
    if not os.path.exists(program):
        return Unstartable(127, f"cannot run {program}: No such file or directory.{_hint(program)}")
    if os.path.isdir(program):
        return Unstartable(126, f"cannot run {program}: Is a directory.")
    return Unstartable(126, f"cannot run {program}: Permission denied.\nTry: chmod +x {program}")


def _hint(program: str) -> str:
    if os.path.isfile(program):
        return f"\nTo run the file in this folder: ./{program}"
    if " " in program:
        return "\nDrop the quotes, or use: reprise run -- bash -c '...'"
    if re.match(r"\w+=", program):
        return "\nSet the variable in front of `reprise`, or with `env`."
    return ""


def refuse_extra_descriptors(command: Sequence[str]) -> None:
    for word in command:
        if _DESCRIPTOR_PATH.search(word):
            raise RepriseError(
                f"the command names {word}, but a job gets only stdin, stdout and stderr.",
                "Move the substitution inside it: reprise run -- bash -c 'CMD <(...)'",
                Cause.INVALID_ARGUMENT,
            )


class Init(NamedTuple):
    pid: int
    child: int
    """The one to wait for: init, or its recorder, which ends as it does."""


def init_options(told: RegisterResponse, io_uring: bool, agent: Path) -> list[str]:
    """For a job that is to be checkpointed."""
    options = ["-u"] if told.rootless else [] if io_uring else ["-s"]
    if told.HasField("undo_log"):
        library = _lasting_copy(UNDO_LIBRARY, "undo") if told.rootless else UNDO_LIBRARY
        options += ["-r", str(library)]
        if DRIVER.exists() and not told.rootless:  # Without root no CUDA process can be saved.
            options += ["-n", str(NCCL_GATE)]
        options += ["-t", os.fsdecode(table)] if (table := told.undo_log.table_file) else []
        options += [f"-w{os.fsdecode(folder)}" for folder in told.undo_log.shared_scratch]
        if told.opens_containers and not io_uring:  # Only the filter sees changes from in there.
            stand_in = (sys.executable, "-I", "-m", "reprise_shim.apptainer", agent)
            options += [f"-a{word}" for word in stand_in]
    return options


def start_init(command: Sequence[str], descriptors: Mapping[int, int], options: list[str]) -> Init:
    program = _lasting_copy(NATIVE, "init") if "-u" in options else NATIVE
    with contextlib.ExitStack() as stack:
        reading, writing = os.pipe()
        told = stack.enter_context(open(reading))
        # Above init's own numbers, so that putting one in its place cannot close another.
        lifted = {
            number: fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, PID_FD + 1)
            for number, fd in {**descriptors, PID_FD: writing}.items()
        }
        try:
            child = os.posix_spawn(
                program,
                _init_arguments(command, ["-p", *options]),
                job_env.job_environment(),
                file_actions=[(os.POSIX_SPAWN_DUP2, fd, number) for number, fd in lifted.items()],
            )
        except OSError as error:
            raise RepriseError(f"cannot start the job's init: {error.strerror}.") from None
        finally:
            for fd in (writing, *lifted.values()):
                os.close(fd)
        return Init(int(told.readline() or child), child)


@contextlib.contextmanager
def order_for_agent(command: Sequence[str], options: list[str]) -> Iterator[int]:
    """What init would inherit from this process. Each character stands for a byte."""
    variables = job_env.job_environment().items()
    order = {
        "arguments": [os.fsencode(word) for word in _init_arguments(command, options)],
        "variables": {name.decode("latin-1"): value for name, value in variables},
        "folder": os.getcwdb(),
        "umask": int(processes.status(os.getpid())["Umask"][0], 8),
        "niceness": os.nice(0),
        "open_files": resource.getrlimit(resource.RLIMIT_NOFILE)[0],
    }
    with open(syscalls.memory_file("order"), "w") as file:
        json.dump(order, file, default=lambda data: data.decode("latin-1"))
        file.flush()
        yield file.fileno()


def _init_arguments(command: Sequence[str], options: list[str]) -> list[str]:
    return ["reprise-init", "-i", str(job_env.ignored_signals()), *options, "--", *command]


def _lasting_copy(original: Path, name: str) -> Path:
    """Without root, a checkpoint needs what the job maps at its old path even after an upgrade."""
    program = original.read_bytes()
    path = xdg.data_folder() / f"{name}-{hashlib.blake2s(program, digest_size=8).hexdigest()}"
    try:
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as draft:
                draft.write(program)
                os.fchmod(draft.fileno(), 0o700)
            try:
                os.link(draft.name, path)  # Not a rename: another job may be running the first.
            except FileExistsError:
                pass
            finally:
                Path(draft.name).unlink()
        return path
    except OSError as error:
        raise RepriseError(
            f"cannot write {path}: {error.strerror}.", "Point XDG_DATA_HOME at a folder of yours."
        ) from None

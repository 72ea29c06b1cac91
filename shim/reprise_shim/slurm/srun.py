"""The stand-in for `srun` in a script under `reprise sbatch`.

Slurm's own starts its tasks from slurmstepd, outside the tree that is checkpointed. This one starts
them as its children. It is checkpointed with them, so it maps no library but Python's own.
"""

import contextlib
import fcntl
import itertools
import mmap
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NoReturn

from reprise_proto.errors import RepriseError
from reprise_shim import inheritance
from reprise_shim.slurm import allocation
from reprise_shim.slurm.programs import slurms_own
from reprise_shim.slurm.step import Step, unsupported, whole

_FORWARDED = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
_FIRST_GPU_SLOT = 1 << 20
_STEPS_PER_RUN = 100_000
_PATTERN = re.compile(r"%([0-9]*)([%AaJjNnstux])")
_MPI_LIBRARY = re.compile(rb"\0libmpi\w*\.so")
_LIBRARY_NAMES_END = 4 << 20


def main(words: Sequence[str]) -> int:
    variables = inheritance.job_variables()
    if not allocation.is_within(variables):
        _become_slurms(words, variables)
    step = Step.parse(words)
    if step.is_for_slurm(variables):
        _become_slurms(words, variables)
    if not step.command:
        raise RepriseError("there is no command to run.")
    count = step.tasks(variables)
    if count > 1 and _uses_mpi(step, variables):
        cure = "Start it with mpirun, or submit with `reprise sbatch --notify`."
        raise unsupported(f"the MPI program {step.command[0]}", cure)
    gpus = _take_slots(step, count, variables)
    variables = allocation.followed(variables)
    variables |= _step_variables(step, count, variables)
    with contextlib.ExitStack() as stack:
        outlets = _Outlets(step, stack)
        tasks = [
            _start(step, variables | _task_variables(step, rank, gpus, variables), outlets)
            for rank in range(count)
        ]
        return _supervise(step, tasks)


def _become_slurms(words: Sequence[str], variables: Mapping[str, str]) -> NoReturn:
    os.execve(slurms_own("srun", variables), ["srun", *words], variables)


def _uses_mpi(step: Step, variables: Mapping[str, str]) -> bool:
    """Without Slurm's PMI, each task would quietly take itself for the only one."""
    if step.options.get("mpi", "none") != "none":
        return True
    path = shutil.which(step.command[0], path=variables.get("PATH")) or step.command[0]
    with (
        contextlib.suppress(OSError, ValueError),  # Starting it will tell.
        open(path, "rb") as file,
        mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as program,
    ):
        return bool(_MPI_LIBRARY.search(program[:_LIBRARY_NAMES_END]))
    return False


def _take_slots(step: Step, tasks: int, variables: Mapping[str, str]) -> list[int] | None:
    """Waits until other steps leave room. Returns its GPUs, as places in the job's list.

    A slot is a locked byte of one file. CRIU restores the locks, and they end with their holder.
    """
    present = whole(variables.get("SLURM_CPUS_ON_NODE", "")) or 1
    cpus, gpus = step.cpus(variables, tasks, present), step.gpus(tasks)
    visible = len(_listed(variables.get("CUDA_VISIBLE_DEVICES", "")))
    if gpus and gpus > visible:
        raise RepriseError(f"it asks for {gpus} GPUs, and the job has {visible}.")
    if "overlap" in step.options:
        return None if gpus is None else list(range(gpus))
    slots = os.open(Path(variables[allocation.FOLDER], "slots"), os.O_RDWR)
    while True:
        if len(_lock(slots, 0, present, cpus)) == cpus:
            places = _lock(slots, _FIRST_GPU_SLOT, visible, gpus or 0)
            if len(places) == (gpus or 0):
                return None if gpus is None else places
        fcntl.lockf(slots, fcntl.LOCK_UN)
        time.sleep(random.uniform(0.1, 1))


def _lock(slots: int, first: int, present: int, wanted: int) -> list[int]:
    taken: list[int] = []
    for place in range(present):
        if len(taken) < wanted:
            with contextlib.suppress(BlockingIOError, PermissionError):  # Another step has it.
                fcntl.lockf(slots, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, first + place)
                taken.append(place)
    return taken


def _listed(devices: str) -> list[str]:
    return [device for device in devices.split(",") if device not in ("", "NoDevFiles")]


def _step_variables(step: Step, tasks: int, variables: Mapping[str, str]) -> dict[str, str]:
    number = str(_step_number(variables))
    added = {
        **dict.fromkeys(("SLURM_STEP_ID", "SLURM_STEPID"), number),
        **dict.fromkeys(("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_TASKS_PER_NODE"), str(tasks)),
        **dict.fromkeys(("SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE"), str(tasks)),
        "SLURM_STEP_NUM_NODES": "1",
        "SLURM_STEP_NODELIST": variables.get("SLURM_JOB_NODELIST", ""),
        "SLURM_GTIDS": ",".join(map(str, range(tasks))),
        **dict.fromkeys(("SLURM_LAUNCH_NODE_IPADDR", "SLURM_SRUN_COMM_HOST"), "127.0.0.1"),
    }
    if "cpus-per-task" in step.options:
        added["SLURM_CPUS_PER_TASK"] = step.options["cpus-per-task"]
    return added


def _step_number(variables: Mapping[str, str]) -> int:
    """Not from 0 after a restore, since steps of the run before may still be there."""
    folder = Path(variables[allocation.FOLDER], "steps")
    first = whole(variables.get("SLURM_RESTART_COUNT", "")) * _STEPS_PER_RUN
    for number in itertools.count(first + len(os.listdir(folder))):
        with contextlib.suppress(FileExistsError):
            (folder / str(number)).mkdir()
            break
    return number


def _task_variables(
    step: Step, rank: int, gpus: list[int] | None, variables: Mapping[str, str]
) -> dict[str, str]:
    added = dict.fromkeys(("SLURM_PROCID", "SLURM_LOCALID"), str(rank))
    if gpus is None:
        return added
    if "gpus-per-task" in step.options:
        each = len(gpus) // int(variables["SLURM_NTASKS"])
        gpus = gpus[rank * each : (rank + 1) * each]
    for name in allocation.GPU_LISTS:
        if devices := _listed(variables.get(name, "")):
            added[name] = ",".join(devices[place] for place in gpus if place < len(devices))
    return added


def _exported(step: Step, variables: Mapping[str, str]) -> dict[str, str]:
    entries = [entry.partition("=") for entry in step.options.get("export", "ALL").split(",")]
    names = {name for name, _, _ in entries}
    kept = {
        name: value
        for name, value in variables.items()
        if "ALL" in names
        or name in (*names, *allocation.GPU_LISTS)
        or name.startswith(("SLURM", "_REPRISE"))
    }
    return kept | {name: value for name, equals, value in entries if equals}


class _Outlets:
    """Where the tasks' streams go. Tasks that name the same file share its offset."""

    def __init__(self, step: Step, stack: contextlib.ExitStack) -> None:
        self._options = step.options
        self._stack = stack
        self._files: dict[str, int] = {}

    def input(self, variables: Mapping[str, str]) -> int:
        pattern, rank = self._options.get("input", "0"), variables["SLURM_PROCID"]
        if pattern in ("none", "all") or pattern.isdecimal():
            return 0 if pattern.replace("all", "0") == rank else subprocess.DEVNULL
        return self._open(_filled(pattern, variables), os.O_RDONLY)

    def output(self, fd: int, variables: Mapping[str, str]) -> int:
        pattern = self._options.get("output", "all")
        pattern = self._options.get("error", pattern) if fd == 2 else pattern
        if pattern == "none" or (pattern.isdecimal() and pattern != variables["SLURM_PROCID"]):
            pattern = os.devnull
        if pattern != "all" and not pattern.isdecimal():
            path = _filled(pattern, variables)
            if path not in self._files:
                mode = os.O_APPEND if self._options.get("open-mode") == "append" else os.O_TRUNC
                self._files[path] = self._open(path, os.O_WRONLY | os.O_CREAT | mode)
            fd = self._files[path]
        return self._labelled(fd, variables) if "label" in self._options else fd

    def _open(self, path: str, flags: int) -> int:
        try:
            return os.open(path, flags, 0o666)
        except OSError as error:
            raise RepriseError(f"cannot open {path}: {error.strerror}.") from None

    def _labelled(self, target: int, variables: Mapping[str, str]) -> int:
        width = len(str(int(variables["SLURM_NTASKS"]) - 1))
        label = f"{variables['SLURM_PROCID']:>{width}}: ".encode()
        reading, writing = os.pipe()

        def relay(lines: IO[bytes]) -> None:
            with lines, contextlib.suppress(BrokenPipeError), open(os.dup(target), "wb") as out:
                for line in lines:
                    out.write(label + line.removesuffix(b"\n") + b"\n")
                    out.flush()

        thread = threading.Thread(target=relay, args=[os.fdopen(reading, "rb")])
        thread.start()
        self._stack.callback(thread.join)
        self._stack.callback(os.close, writing)
        return writing


def _filled(pattern: str, variables: Mapping[str, str]) -> str:
    job, step = variables["SLURM_JOB_ID"], variables["SLURM_STEP_ID"]
    values = {
        "%": "%",
        "j": job,
        "J": f"{job}.{step}",
        "s": step,
        "n": "0",
        "A": variables.get("SLURM_ARRAY_JOB_ID", job),
        "a": variables.get("SLURM_ARRAY_TASK_ID", "4294967294"),
        "N": variables.get("SLURMD_NODENAME", ""),
        "t": variables["SLURM_PROCID"],
        "u": variables.get("SLURM_JOB_USER", ""),
        "x": variables.get("SLURM_JOB_NAME", ""),
    }
    return _PATTERN.sub(lambda found: values[found[2]].zfill(int(found[1] or 0)), pattern)


def _start(step: Step, variables: Mapping[str, str], outlets: _Outlets) -> "subprocess.Popen[Any]":
    program = step.command[0]
    try:
        return subprocess.Popen(
            step.command,
            executable=shutil.which(program, path=f"{variables.get('PATH', '')}:.") or program,
            cwd=step.options.get("chdir"),
            env=_exported(step, variables),
            stdin=outlets.input(variables),
            stdout=outlets.output(1, variables),
            stderr=outlets.output(2, variables),
        )
    except OSError as error:
        raise RepriseError(f"cannot run {program}: {error.strerror}.") from None


def _supervise(step: Step, tasks: Sequence["subprocess.Popen[Any]"]) -> int:
    """Returns the highest status."""
    running = {task.pid for task in tasks}

    def send(number: int) -> None:
        for pid in running:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    for forwarded in _FORWARDED:
        signal.signal(forwarded, lambda number, _: send(number))
    signal.signal(signal.SIGALRM, lambda *_: send(signal.SIGTERM))
    signal.alarm(step.seconds() or 0)
    worst = 0
    while running:
        pid, status = os.wait()
        running.discard(pid)
        code = os.waitstatus_to_exitcode(status)
        worst = max(worst, 128 - code if code < 0 else code)
        if code and step.options.get("kill-on-bad-exit", "0") != "0":
            send(signal.SIGTERM)
    return worst


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        sys.exit(main(sys.argv[1:]))
    except RepriseError as problem:
        sys.exit("srun (reprise): " + str(problem).replace("\n", "\n  "))

"""The streams of the stand-in `srun`'s tasks."""

import contextlib
import os
import re
import subprocess
import threading
from collections.abc import Mapping
from typing import IO

from reprise_proto.errors import RepriseError
from reprise_shim.slurm.step import Step

_PATTERN = re.compile(r"%([0-9]*)([%AaJjNnstux])")


class TaskStreams:
    """Where the tasks' streams go. Tasks that name the same file share its offset."""

    def __init__(self, step: Step, stack: contextlib.ExitStack, *, remote: bool) -> None:
        """`remote` is on another node than `srun`, which writes the files that all tasks share."""
        self._remote = remote
        self._options = step.options
        self._stack = stack
        self._files: dict[str, int] = {}

    @property
    def reader(self) -> int | None:
        """The rank that gets the input of `srun`."""
        pattern = self._options.get("input", "all").replace("all", "0")
        return int(pattern) if pattern.isdecimal() else None

    def input(self, variables: Mapping[str, str]) -> int:
        if self.reader is not None or self._options["input"] == "none":
            return 0 if self.reader == int(variables["SLURM_PROCID"]) else subprocess.DEVNULL
        return self._open(_filled(self._options["input"], variables), os.O_RDONLY)

    def output(self, fd: int, variables: Mapping[str, str]) -> int:
        pattern = self._pattern(fd)
        if pattern == "none" or (pattern.isdecimal() and pattern != variables["SLURM_PROCID"]):
            fd = self._file(os.devnull)
        elif _names_a_place(pattern):
            fd = self._file(_filled(pattern, variables))
        elif not self._remote:
            fd = self.common(fd, variables)
        return self._labelled(fd, variables) if "label" in self._options else fd

    def common(self, fd: int, variables: Mapping[str, str]) -> int:
        """For what is not written to a file of its task or node."""
        pattern = self._pattern(fd)
        if pattern in ("all", "none") or pattern.isdecimal() or _names_a_place(pattern):
            return fd
        return self._file(_filled(pattern, variables))

    def _pattern(self, fd: int) -> str:
        pattern = self._options.get("output", "all")
        return self._options.get("error", pattern) if fd == 2 else pattern

    def _file(self, path: str) -> int:
        if path not in self._files:
            mode = 0 if self._options.get("open-mode") == "append" else os.O_TRUNC
            self._files[path] = self._open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | mode)
        return self._files[path]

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


def _names_a_place(pattern: str) -> bool:
    return any(letter in "tnN" for _, letter in _PATTERN.findall(pattern))


def _filled(pattern: str, variables: Mapping[str, str]) -> str:
    job, step = variables["SLURM_JOB_ID"], variables["SLURM_STEP_ID"]
    values = {
        "%": "%",
        "j": job,
        "J": f"{job}.{step}",
        "s": step,
        "n": variables.get("SLURM_NODEID", "0"),
        "A": variables.get("SLURM_ARRAY_JOB_ID", job),
        "a": variables.get("SLURM_ARRAY_TASK_ID", "4294967294"),
        "N": variables.get("SLURMD_NODENAME", ""),
        "t": variables.get("SLURM_PROCID", "0"),
        "u": variables.get("SLURM_JOB_USER", ""),
        "x": variables.get("SLURM_JOB_NAME", ""),
    }
    return _PATTERN.sub(lambda found: values[found[2]].zfill(int(found[1] or 0)), pattern)

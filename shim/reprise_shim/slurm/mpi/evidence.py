"""Whether a command is visibly an MPI program. One that a script of its own starts is not."""

import os
import re
import shutil
from collections.abc import Mapping, Sequence

from reprise_shim.slurm.words import Grammar

_LINKED = re.compile(rb"\0libmpi\w*\.so")
_IMPORTS = re.compile(rb"(?:^|;)[ \t]*(?:from|import(?:[ \t]+[\w. ]+,)*)[ \t]+mpi4py\b", re.M)
_PYTHON_NAME = re.compile(r"(python|pypy)[0-9.]*t?")
_PYTHON = Grammar(switches="bBdEhiIOPqRsSuvVx", optional="", long_switches=["help", "version"])
_PREFIXES = ("env", "ionice", "nice", "nohup", "numactl", "stdbuf", "taskset", "time", "timeout")
"""Each runs the rest of its command."""
_LIBRARY_NAMES_END = 4 << 20


def program_of(command: Sequence[str], variables: Mapping[str, str], folder: str) -> list[str]:
    """The command from its real program on, with that program's path. Empty if there is none."""
    for place, word in enumerate(command):
        named = os.path.join(folder, word) if "/" in word else word
        path = shutil.which(named, path=f"{variables.get('PATH', '')}:{folder}")
        if path and os.path.basename(path) not in _PREFIXES:
            return [path, *command[place + 1 :]]
        if not (path or place):
            break
    return []


def shows_mpi(program: Sequence[str], folder: str) -> bool:
    """`program` is from `program_of`, and `folder` is where it will run."""
    if not program:
        return False
    start = _start_of(program[0])
    if start.startswith(b"#!"):
        return b"python" in start.partition(b"\n")[0] and bool(_IMPORTS.search(start))
    is_python = _PYTHON_NAME.fullmatch(os.path.basename(program[0]))
    return bool(_LINKED.search(start) or (is_python and _runs_mpi4py(program[1:], folder)))


def _runs_mpi4py(arguments: Sequence[str], folder: str) -> bool:
    options, files = _PYTHON.split(arguments)
    if source := next((option for option in options if option.name in ("c", "m")), None):
        text = source.value or ""
        if source.name == "c":
            return bool(_IMPORTS.search(os.fsencode(text)))
        if text.partition(".")[0] == "mpi4py":
            return True
        files = [text.replace(".", "/") + end for end in (".py", "/__main__.py", "/__init__.py")]
    else:
        files = files[:1]
    return any(_IMPORTS.search(_start_of(os.path.join(folder, file))) for file in files)


def _start_of(path: str) -> bytes:
    if not os.path.isfile(path):  # Reading a pipe would take the script from Python.
        return b""
    try:
        with open(path, "rb") as file:
            return file.read(_LIBRARY_NAMES_END)
    except OSError:  # Starting it will tell.
        return b""

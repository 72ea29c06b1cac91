"""The `srun` lines of a script that the stand-in is sure to refuse, told at submission."""

import contextlib
import functools
import os
import re
from collections.abc import Callable, Mapping

from reprise_proto.errors import Cause, RepriseError
from reprise_shim.slurm import policy, shell_lines
from reprise_shim.slurm.commands import Commands
from reprise_shim.slurm.mpi import choice
from reprise_shim.slurm.shell_lines import Command
from reprise_shim.slurm.step import Step

_SHELL = re.compile(rb"#![^\n]*\b(ba|da|k|z)?sh\b")
_OWN_SRUN = re.compile(rb"\bsrun[ \t]*\(|\b(function|alias)[ \t]+srun\b")
_KEEP_THE_TYPE = (
    *("[", "[[", "cat", "cd", "cp", "date", "echo", "env", "exit", "export", "hostname", "ln"),
    *("ls", "mkdir", "mv", "printf", "pwd", "rm", "set", "srun", "test", "touch", "ulimit"),
)
"""Any other command may be a function that sets SLURM_MPI_TYPE, as `module` is."""


def check(
    script: bytes, variables: Mapping[str, str], nodes: int, site_default: Callable[[], str]
) -> None:
    """`variables` are those that the script will begin with, as far as they are known."""
    if not _SHELL.match(script) or _OWN_SRUN.search(script):
        return
    site_default = functools.cache(site_default)
    known: Mapping[str, str] | None = variables
    for command in shell_lines.commands(script):
        if command.certain and command.words[0] == "srun":
            try:
                _check_step(Step.parse(command.literal[1:]), variables, known, nodes, site_default)
            except RepriseError as error:
                raise RepriseError(
                    f"the script's `{' '.join(command.words)}` would fail: {error.what}",
                    error.cure,
                    Cause.INVALID_ARGUMENT,
                ) from None
        known = _after(command, known)


def mpi_default() -> str:
    with contextlib.suppress(RepriseError):  # Then `sbatch` will say what is wrong.
        shown = Commands(os.environ).briefly("scontrol", "show", "config")
        return policy.mpi_default(policy.configuration(shown))
    return "none"


def _check_step(
    step: Step,
    variables: Mapping[str, str],
    known: Mapping[str, str] | None,
    nodes: int,
    site_default: Callable[[], str],
) -> None:
    """`known` is None if the script may have changed its variables."""
    if not step.command or step.is_for_slurm({}):  # More options may follow.
        return
    narrowed = step.options.keys() & {"nodes", "nodelist", "exclude", "relative"}
    tasks = step.tasks({}, 1, 1) if narrowed else step.tasks(variables, nodes, nodes)
    if tasks > 1 and step.options.get("mpi"):
        choice.offer(step, {}, tasks, visible=False)
    elif tasks > 1 and known is not None:
        default = {} if known.get(choice.VARIABLE) else {choice.DEFAULT: site_default()}
        choice.offer(step, {**known, **default}, tasks, visible=False)


def _after(command: Command, known: Mapping[str, str] | None) -> Mapping[str, str] | None:
    name, _, value = "".join(command.literal[1:]).partition("=")
    if command.certain and command.words[0] == "export" and name == choice.VARIABLE:
        return {name: value} if value and len(command.words) == 2 else None
    assigns = all(re.match(r"\w+=", word) for word in command.words)
    harmless = assigns or command.words[0] in _KEEP_THE_TYPE
    return known if harmless and choice.VARIABLE not in "".join(command.words) else None

"""`reprise sbatch`, at the login node.

Slurm is given a wrapper that has the script's directives, one command, and then the script itself.
So the job's copy is made at submission, as without Reprise, and all else is `sbatch`'s own doing.
"""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from reprise_agent.settings import RUN_FLAGS, Settings, load_settings
from reprise_proto.errors import Cause, RepriseError
from reprise_shim import inheritance
from reprise_shim.slurm.words import Grammar, Option

IN_JOB = "--in-job"
EMPTY_OUTPUT = "empty-output"
"""Tells the first run to do what Slurm was kept from doing."""
SCRIPT_FOLLOWS = b"\n# The script that was given to `reprise sbatch`:\n"

_OWN = {spelling[2:]: (field, flag) for field, (spelling, flag) in RUN_FLAGS.items()}
_OWN_SWITCHES = [name for name, (_, flag) in _OWN.items() if not flag.metavar]
_SBATCH = Grammar(
    switches="hHOQsvVW",
    optional="k",
    long_switches=[
        *("consolidate-segments", "contiguous", "exclusive", "external", "get-user-env", "help"),
        *("hold", "ignore-pbs", "nice", "no-kill", "no-requeue", "oom-kill-step", "overcommit"),
        *("oversubscribe", "parsable", "propagate", "quiet", "reboot", "requeue", "spread-job"),
        *("spread-segments", "stepmgr", "test-only", "usage", "use-min-nodes", "verbose"),
        *("version", "wait", *_OWN_SWITCHES, *(f"no-{name}" for name in _OWN_SWITCHES)),
    ],
)


def submit(words: Sequence[str]) -> int:
    """Returns the status of `sbatch`."""
    options, rest = _SBATCH.split(words)
    own = [option for option in options if _is_own(option)]
    theirs = [option for option in options if not _is_own(option)]
    if any(o.is_("h", "help") or o.is_("V", "version") or o.is_("", "usage") for o in theirs):
        return _sbatch(_words(theirs))
    settings = _settings(own)
    if settings.source:
        raise RepriseError(
            "--from continues another job's command, so it cannot begin a script.",
            "Put `reprise run --from` into the script, and submit that with sbatch.",
            Cause.INVALID_ARGUMENT,
        )
    name, script = _script(theirs, rest)
    theirs = [option for option in theirs if not option.is_("", "wrap", 2)]
    header = _header(script)
    given = [*_directives(header), *theirs]
    added, output = [] if settings.notify else _one_node(given), "as-is"
    if not (os.environ.get("SBATCH_OPEN_MODE") or any(o.is_("", "open-mode", 2) for o in given)):
        # Slurm would empty the output at every restart, even at one of a job that has finished.
        added, output = [*added, "--open-mode=append"], EMPTY_OUTPUT
    with tempfile.TemporaryDirectory(prefix="reprise-sbatch-") as folder:
        wrapper = Path(folder, name)  # Slurm names the job after it.
        command = _command([*_flags(own, settings), "--", output, name])
        wrapper.write_bytes(b"#!/bin/bash\n" + header + command + SCRIPT_FOLLOWS + script)
        return _sbatch([*_words(theirs), *added, str(wrapper), *rest[1:]])


def split_own(words: Sequence[str]) -> tuple[Settings, list[str]]:
    """For the wrapper's command, whose options are all Reprise's."""
    options, rest = _SBATCH.split(words)
    return _settings(options), rest


def _settings(options: Sequence[Option]) -> Settings:
    flags: dict[str, object] = {}
    config = None
    for option in options:
        name = option.name if option.name in (*_OWN, "config") else option.name.removeprefix("no-")
        if name in _OWN_SWITCHES:
            flags[_OWN[name][0]] = name == option.name if option.value is None else option.value
        elif option.value is None:
            raise RepriseError(f"--{name} needs a value.", cause=Cause.INVALID_ARGUMENT)
        elif name == "config":
            config = Path(option.value)
        elif _OWN[name][1].repeatable:
            flags[_OWN[name][0]] = [same.value for same in options if same.name == name]
        else:
            flags[_OWN[name][0]] = option.value
    return load_settings(config, **flags)


def _is_own(option: Option) -> bool:
    names = (*_OWN, "config", *(f"no-{name}" for name in _OWN_SWITCHES))
    return option.words[0].startswith("--") and option.name in names


def _flags(own: Sequence[Option], settings: Settings) -> list[str]:
    """With absolute paths, since the job may start in another folder."""
    flags: list[str] = []
    for option in own:
        field = _OWN[option.name][0] if option.name in _OWN else "site"
        value = getattr(settings, field) if option.value is not None else None
        if isinstance(value, str | Path | tuple):
            values = value if isinstance(value, tuple) else [value]
            flags += (flag for each in values if (flag := f"--{option.name}={each}") not in flags)
        else:
            flags += option.words
    return flags


def _script(options: Sequence[Option], rest: Sequence[str]) -> tuple[str, bytes]:
    """The job's default name, and its script."""
    if wraps := [option.value for option in options if option.is_("", "wrap", 2)]:
        if rest or wraps[-1] is None:
            raise RepriseError(
                "--wrap takes one command, in quotes, and no script.", cause=Cause.INVALID_ARGUMENT
            )
        return "wrap", b"#!/bin/sh\n\n" + os.fsencode(wraps[-1]) + b"\n"
    path = rest[0] if rest else "the standard input"
    try:
        if not rest:
            name, script = "sbatch", sys.stdin.buffer.read()
        else:
            found = path if os.path.exists(path) else shutil.which(path, os.R_OK) or path
            name, script = os.path.basename(path), Path(found).read_bytes()
    except OSError as error:
        raise RepriseError(f"cannot read the script {path}: {error.strerror}.") from None
    if not re.match(rb"#![ \t]*\S", script):
        mark = " It begins with a byte order mark." if script.startswith(b"\xef\xbb\xbf") else ""
        raise RepriseError(
            f"{path} is not a batch script.{mark}",
            "Its first line must name an interpreter, such as #!/bin/bash",
            Cause.INVALID_ARGUMENT,
        )
    if b"\r" in script.partition(b"\n")[0]:
        raise RepriseError(
            f"{path} has DOS or Mac line breaks.",
            "Convert them with dos2unix.",
            Cause.INVALID_ARGUMENT,
        )
    return name, script


def _header(script: bytes) -> bytes:
    """The comments before the first command, where Slurm looks for directives."""
    header = b""
    for line in script.split(b"\n")[1:]:
        if line.strip()[:1] not in (b"", b"#"):
            break
        header += line + b"\n" if line.lstrip(b" \t").startswith(b"#") else b"\n"
    return header


def _directives(header: bytes) -> list[Option]:
    options: list[Option] = []
    for line in re.findall(r"^#SBATCH(.*)", os.fsdecode(header), re.M):
        try:
            words = shlex.split(line, comments=True)
        except ValueError:
            continue  # sbatch will say what is wrong with it.
        options += _SBATCH.split([":"] if words in (["hetjob"], ["packjob"]) else words)[0]
    return options


def _one_node(options: Sequence[Option]) -> list[str]:
    """Later `options` override earlier ones."""
    nodes, tasks = _number(options, "N", "nodes"), _number(options, "n", "ntasks")
    per_node = _number(options, "", "ntasks-per-node")
    if nodes > 1 or tasks > per_node > 0 or any(option.name == ":" for option in options):
        raise RepriseError(
            "this job spans several nodes, and Reprise checkpoints a script on one only.",
            "If the program saves its own state on a signal, name that one: "
            "reprise sbatch --notify USR1",
            Cause.INVALID_ARGUMENT,
        )
    return ["--nodes=1"]


def _number(options: Sequence[Option], short: str, long: str) -> int:
    """The least of a range. 0 if it is not given."""
    values = [option.value or "" for option in options if option.is_(short, long)]
    found = re.match(r"\s*([0-9]{1,9})(k?)", values[-1], re.I) if values else None
    return int(found[1]) * (1024 if found[2] else 1) if found else 0


def _command(words: Sequence[str]) -> bytes:
    here = Path(sys.argv[0]).absolute().with_name("reprise")
    text = (
        f'_reprise={shlex.quote(str(here))}; [ -x "$_reprise" ] || _reprise=reprise\n'
        f'exec "$_reprise" sbatch {IN_JOB} "$0" {shlex.join(words)} "$@"'
    )
    return os.fsencode(text)


def _words(options: Sequence[Option]) -> list[str]:
    return [word for option in options for word in option.words]


def _sbatch(words: Sequence[str]) -> int:
    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C reaches sbatch too.
    try:
        status = subprocess.run(["sbatch", *words], env=inheritance.job_environment()).returncode
    except OSError as error:
        raise RepriseError(
            f"cannot run sbatch: {error.strerror}.", "Put Slurm's commands on your PATH."
        ) from None
    return 128 - status if status < 0 else status

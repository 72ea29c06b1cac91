"""Starting a shim from the words of a command line."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from reprise_cli.mistakes import flag_for_a_value
from reprise_core.settings import RUN_FLAGS, load_settings
from reprise_proto.errors import EXIT_REFUSED, RepriseError
from reprise_shim import run as shim
from reprise_shim.reporter import Reporter
from reprise_shim.slurm import batch, submission, wrapping


def start(verb: str, words: Sequence[str]) -> int | None:
    """The exit status, or None if the words are for Typer."""
    if verb == "run":
        return run(*parsed) if (parsed := parse_run(words)) else None
    if words[:1] == [submission.IN_JOB] and len(words) >= 5:
        return batch.run(Path(words[1]), words[2:])
    if words and words[0].partition("=")[0] == wrapping.WRAPPED:
        return wrapping.submit(words[0], words[1:])
    return None if submission.asks_for_help(words) else submission.submit(words)


def parse_run(words: Sequence[str]) -> tuple[list[str], dict[str, Any]] | None:
    """The command and the flags, unless a flag is unknown or the words end early."""
    valued = {spelling: f for f, (spelling, about) in RUN_FLAGS.items() if about.metavar}
    valued["--config"] = "config"
    switches = {"--json": ("as_json", True)}
    for field, (spelling, about) in RUN_FLAGS.items():
        if not about.metavar:
            switches |= {spelling: (field, True), f"--no-{spelling[2:]}": (field, False)}
    rest, flags = list(words), dict[str, Any]()
    while rest and rest[0].startswith("-") and (word := rest.pop(0)) != "--":
        name, equals, value = word.partition("=")
        if word in switches:
            flags.update([switches[word]])
        elif word in valued and rest and rest[0].startswith("--"):
            raise flag_for_a_value(word, rest[0])
        elif name in valued and (equals or rest):
            field, value = valued[name], value if equals else rest.pop(0)
            repeats = field in RUN_FLAGS and RUN_FLAGS[field][1].repeatable
            flags[field] = [*flags.get(field, []), value] if repeats else value
        else:
            return None
    return rest, flags


def run(command: Sequence[str], flags: Mapping[str, Any]) -> int:
    say, given = Reporter(bool(flags.get("as_json"))), dict(flags)
    config = given.pop("config", None)
    try:
        settings = load_settings(None if config is None else Path(config), **given)
        say = Reporter(settings.as_json)
        if not command and not settings.source:
            raise RepriseError("there is no command to run.", "Try: reprise run -- python train.py")
        batch.run_plainly_if_within(settings, command)
        return shim.run(settings, command, say)
    except RepriseError as error:
        say(str(error), "error")
        return EXIT_REFUSED

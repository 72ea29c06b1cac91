"""Help, and completion in real shells."""

import contextlib
import os
import pty
import re
import select
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from reprise_cli import shims
from reprise_cli.verbs import VERBS, app
from reprise_core.settings import RUN_FLAGS
from reprise_proto.errors import RepriseError
from testbed import wait_until
from tests.desk import PATIENCE, REPRISE, stages
from tests.slurm.batch import TOOLS

SHELLS = {
    "bash": (["bash", "--norc"], 'eval "$(reprise --show-completion)"'),
    "zsh": (["zsh", "-f"], 'autoload compinit; compinit -uD; eval "$(reprise --show-completion)"'),
    "fish": (["fish", "--no-config"], "reprise --show-completion | source"),
}


def imported_by(*words):
    argv = [sys.executable, "-X", "importtime", "-c", "from reprise_cli.main import main; main()"]
    said = subprocess.run([*argv, *words], capture_output=True, text=True, check=True).stderr
    return {line.split("|")[-1].strip().split(".")[0] for line in said.splitlines()}


def test_help_loads_nothing_heavy():
    loaded = imported_by("--help")
    assert "typer" in loaded
    assert not loaded & {"pydantic", "rich", "grpc", "reprise_agent", "reprise_core"}


def test_a_shim_loads_none_of_the_agents_libraries(desk):
    running = desk.start(stages(1)).wait_for("stage 0")
    mapped = Path(f"/proc/{running.process.pid}/maps").read_text()
    assert "cygrpc" in mapped
    heavy = ("cryptography", "zstandard", "blake3", "obstore", "numpy", "polars", "cuda")
    heavy += ("libcrypto", "libssl", "pydantic")
    assert [name for name in heavy if f"/{name}" in mapped] == []


SPELLINGS = [spelling for spelling, _ in RUN_FLAGS.values()] + ["--json", "--config"]
FLAGS = [form.format(name[2:]) for name in SPELLINGS for form in ("--{}", "--no-{}", "--{}=a=b")]
OTHERS = ["--", "-", "-h", "--help", "--nam", "--name=", "--carry", "python", "a b"]


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(st.lists(st.sampled_from(FLAGS) | st.sampled_from(OTHERS), max_size=4))
def test_a_shim_reads_its_words_as_typer_would(words):
    parsed = None
    with contextlib.suppress(RepriseError):
        parsed = shims.parse_run(words)
    if parsed:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(shims, "run", lambda *given: seen.extend(given) or 0)
            seen = []
            assert CliRunner().invoke(app, ["run", *words]).exit_code == 0
        flags = {field: value for field, value in seen[1].items() if value is not None}
        if "config" in parsed[1]:
            parsed[1]["config"] = Path(parsed[1]["config"])
        assert parsed == (seen[0], flags)


@pytest.mark.parametrize("following", ["--", "--fresh"])
def test_a_flag_whose_value_was_an_empty_variable_takes_no_other_word(following):
    with pytest.raises(RepriseError, match="--store has no value"):
        shims.parse_run(["--store", following, "true"])


@pytest.mark.parametrize(
    "words", ["history job --html", "rm job --store", "ls --state", "agent init --store"]
)
def test_no_verb_takes_a_flag_for_the_value_of_another(words):
    error = CliRunner().invoke(app, [*words.split(), "--json"]).exception
    assert error.what == f"{words.split()[-1]} has no value."


@pytest.mark.parametrize("verb", [verb for verb in VERBS if verb != "sbatch"])
def test_each_verb_has_its_own_help(verb):
    shown = CliRunner().invoke(app, [verb, "--help"]).stdout
    assert shown.startswith("Usage: ")
    assert len(re.findall(r"^  (?:-\w, )?--\w", shown, re.M)) > 1
    assert re.findall(r"<(?:bool|str|int|float|path|list)\b|\{\w+\}|\[\[", shown) == []


@pytest.mark.parametrize("shell", SHELLS)
def test_tab_completes_verbs_flags_and_files(shell, tmp_path):
    argv, setup = SHELLS[shell]
    (tmp_path / "some-export.txt").touch()
    path = f"{REPRISE.parent}:{TOOLS}/shells/bin:/usr/bin:/bin"
    variables = {"PATH": path, "HOME": str(tmp_path), "TERM": "dumb", "LANG": "C.UTF-8"}
    keyboard, terminal = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    shown = bytearray()

    def recorded():
        while select.select([keyboard], [], [], 0)[0]:
            shown.extend(os.read(keyboard, 1 << 16))
        return (tmp_path / "done").exists()

    # A line is completed, and then Ctrl-A puts a command before it that only writes it down.
    lines = ["reprise scr\t--anon\tsome-e\t", "reprise agent rot\t"]
    keys = [setup, *(f"{line} >> typed\x01echo " for line in lines), "touch done"]
    command = ["setsid", "--ctty", *argv]
    with subprocess.Popen(command, env=variables, cwd=tmp_path, **streams) as it:
        try:
            os.write(keyboard, "".join(f"{line}\n" for line in keys).encode())
            wait_until(recorded, PATIENCE, "the last line")
        finally:
            it.kill()
            os.close(keyboard)
            os.close(terminal)
    assert (tmp_path / "typed").read_text().splitlines() == [
        "reprise screen --anonymize some-export.txt",
        "reprise agent rotate",
    ], shown

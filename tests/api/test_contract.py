"""The .proto files against the released ones."""

import shutil
import subprocess
from pathlib import Path

import pytest

from tests.api.centre import TOOLS

PROTO = Path(__file__).parents[2] / "proto"


def breaking(folder):
    argv = [TOOLS / "buf", "breaking", folder, "--against", PROTO / "released.binpb"]
    return subprocess.run(argv, capture_output=True, text=True)


def changed(tmp_path, file, old, new):
    shutil.copytree(PROTO, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.py*"))
    path = tmp_path / f"reprise_proto/v1/{file}.proto"
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))
    return breaking(tmp_path)


def test_nothing_released_is_broken():
    found = breaking(PROTO)
    assert found.returncode == 0, found.stdout + found.stderr


@pytest.mark.parametrize(
    ("file", "old", "new", "named"),
    [
        ("scheduler", "rpc Undrain(UndrainRequest) returns (UndrainResponse);", "", "Undrain"),
        ("scheduler", "seconds_at_risk = 9", "seconds_at_risk = 99", "seconds_at_risk"),
        ("agent", "double seconds_lost", "float seconds_lost", "seconds_lost"),
        ("record", "logical_bytes = 3", "size = 3", "logical_bytes"),
    ],
)
def test_a_breaking_change_is_found(tmp_path, file, old, new, named):
    found = changed(tmp_path, file, old, new)
    assert found.returncode == 100
    assert named in found.stdout


def test_an_addition_is_allowed(tmp_path):
    added = "message UndrainResponse { bool was_drained = 99; }"
    assert changed(tmp_path, "scheduler", "message UndrainResponse {}", added).returncode == 0

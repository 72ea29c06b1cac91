"""A requirement that the locks lack would be installed in any version, with no hash checked."""

import re
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

CLONE = Path(__file__).parents[2]
FILE = tomllib.loads((CLONE / "pyproject.toml").read_text())
EXTRAS = FILE["project"]["optional-dependencies"]
REQUIRED = {
    "packages": [
        *FILE["project"]["dependencies"],
        *(each for extra in EXTRAS.keys() - {"all"} for each in EXTRAS[extra]),
        *FILE["dependency-groups"]["dev"],
    ],
    "build": FILE["build-system"]["requires"],
    "uv": ["uv"],
}


@pytest.mark.parametrize("lock", REQUIRED)
def test_it_has_every_requirement_with_hashes_and_names_no_place(lock):
    lines = (CLONE / f"locks/{lock}.txt").read_text().replace("\\\n", "").splitlines()
    pin = re.compile(r"([\w.-]+)==([\w.]+) (?:; [^/]+?)?(?: +--hash=sha256:[0-9a-f]{64} ?)+")
    pins = [pin.fullmatch(line) for line in lines if not line.startswith("#")]
    assert all(pins)
    for need in map(Requirement, REQUIRED[lock]):
        versions = [each[2] for each in pins if each[1] == canonicalize_name(need.name)]
        assert any(need.specifier.filter(versions)), f"{need} is not locked: run `make lock`"

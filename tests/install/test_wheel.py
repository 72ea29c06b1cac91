"""Installed as a user would, from a copy of this tree that is gone by the time it runs."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.desk import PYTHON
from tests.install import drilling

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

CLONE = Path(__file__).parents[2]
UV = Path(sys.executable).with_name("uv")


def run(*argv, cwd):
    return subprocess.run(argv, cwd=cwd, check=True, stdout=subprocess.PIPE, umask=0o022).stdout


def git(*words, cwd):
    who = ("-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "safe.directory=*")
    return run("git", *who, *words, cwd=cwd)


def wheel(source):
    """uv makes it from the source distribution, which is thereby tested too."""
    run(UV, "build", "--quiet", "--build-constraints=locks/build.txt", cwd=source)
    return next(source.glob("dist/*.whl"))


def git_url(source):
    for words in (("init", "-q"), ("add", "."), ("commit", "-qm", "All")):
        git(*words, cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("form", [wheel, git_url])
def test_the_drill_passes(form, no_site, new_desk, tmp_path):
    source = tmp_path / "source"
    listed = git("ls-files", "--cached", "--others", "--exclude-standard", cwd=CLONE).decode()
    for name in filter(lambda name: (CLONE / name).is_file(), listed.splitlines()):
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(CLONE / name, source / name)

    with tempfile.TemporaryDirectory(dir="/var/tmp") as name:
        (venv := Path(name)).chmod(0o755)
        run(PYTHON, "-m", "venv", venv, cwd=venv)
        run(venv / "bin/pip", "install", "--quiet", form(source), cwd=venv)
        shutil.rmtree(source)
        desk = new_desk(no_site.hosts["a"])
        drilling.assert_passes(
            lambda *words: desk.run([venv / "bin/reprise", *words], check=False, timeout=600),
            PYTHON,
        )

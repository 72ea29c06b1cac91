import itertools
import json
import os
import time
from pathlib import Path

import pytest
from typer.testing import CliRunner

from reprise_cli.verbs import app
from reprise_proto.errors import RepriseError
from tests.screen.centre import export


def pytest_collection_modifyitems(items):
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker(pytest.mark.screen)


class Laptop:
    """Runs the verbs in this process, since importing Polars anew takes longer than most tests."""

    def __init__(self, folder):
        self.folder = folder
        self._numbers = itertools.count(1)

    def file(self, content, name=None):
        """Of text, bytes or runs."""
        path = self.folder / (name or f"export{next(self._numbers)}.txt")
        content = export(content) if isinstance(content, list) else content
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    def run(self, *words, input=None):
        words = [word if isinstance(word, str | Path) else self.file(word) for word in words]
        result = CliRunner().invoke(app, list(map(str, words)), input, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result

    def screen(self, content, *more):
        path = content if isinstance(content, Path) else self.file(content)
        return json.loads(self.run("screen", "--json", path, *more).stdout)

    def compare(self, *words):
        return json.loads(self.run("compare", "--json", *words).stdout)

    def refusal(self, *words):
        with pytest.raises(RepriseError) as refused:
            self.run(*words)
        return str(refused.value)


@pytest.fixture
def laptop(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("REPRISE_")]:
            patch.delenv(name)
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path))
        patch.setenv("TZ", "UTC")
        time.tzset()
        yield Laptop(tmp_path)
    time.tzset()

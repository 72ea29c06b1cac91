import os
import tempfile
from pathlib import Path

import pytest

from reprise_agent.criu.install import locate
from reprise_core import settings


@pytest.fixture(autouse=True)
def bare_machine(tmp_path, monkeypatch):
    """No CRIU and no configuration, whatever this machine has."""
    for variable in [name for name in os.environ if name.startswith(("REPRISE_", "XDG_"))]:
        monkeypatch.delenv(variable)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(settings, "SITE_FILE", tmp_path / "no-site.toml")
    monkeypatch.setattr(locate, "MACHINE_PREFIX", tmp_path / "machine")
    monkeypatch.setattr(locate, "system_criu", lambda: None)


@pytest.fixture
def open_folder():
    """Unlike tmp_path, other users can enter it."""
    with tempfile.TemporaryDirectory() as name:
        os.chmod(name, 0o755)
        yield Path(name).resolve()

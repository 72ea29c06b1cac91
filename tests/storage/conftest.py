import tempfile
from pathlib import Path

import pytest

from tests.storage.scene import Scene


@pytest.fixture
def scene(tmp_path):
    return Scene(tmp_path)


@pytest.fixture
def public():
    """A folder that other users can reach, unlike tmp_path, with a site's store in it."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        folder.chmod(0o755)
        (folder / "store").mkdir()
        (folder / "store").chmod(0o1777)
        yield folder

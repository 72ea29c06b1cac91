import tempfile
from pathlib import Path

import pytest

from testbed import Site
from tests.desk import REPRISE
from tests.storage.s3 import S3
from tests.storage.scene import Scene


@pytest.fixture(scope="session")
def cloud():
    """A site with the host "a", and an S3 server."""
    with Site(REPRISE) as site:
        site.s3 = S3(site, site.add_host("a"))
        yield site
        site.s3.close()


@pytest.fixture
def bucket(cloud, tmp_path):
    """The URL of an empty store, which buckets.toml in tmp_path lists."""
    return cloud.s3.enlist(tmp_path / "buckets.toml", cloud.s3.outside_port)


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

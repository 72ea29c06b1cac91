import tempfile
from pathlib import Path

import pytest

from testbed import Site
from tests.desk import REPRISE
from tests.storage.azure import Azure
from tests.storage.s3 import S3
from tests.storage.scene import Scene


@pytest.fixture(scope="session")
def cloud():
    """A site with the hosts "a" and "b", and an S3 server."""
    with Site(REPRISE) as site:
        site.s3 = S3(site, site.add_host("a"))
        site.add_host("b")
        yield site
        site.s3.relay.close()


@pytest.fixture(scope="session")
def s3(cloud):
    return cloud.s3


@pytest.fixture(scope="session")
def az(cloud):
    server = Azure(cloud, cloud.hosts["a"])
    yield server
    server.relay.close()


@pytest.fixture
def server(request):
    """The one for the scheme that the test is parametrized with."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def bucket(cloud, tmp_path):
    """The URL of an empty store, which buckets.toml in tmp_path lists."""
    return cloud.s3.enlist(tmp_path / "buckets.toml", cloud.s3.relay.port)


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

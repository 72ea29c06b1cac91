import pytest

from testbed import Site
from tests.desk import REPRISE


@pytest.fixture(scope="session")
def watched_site():
    """One host, so that the port is its agent's, and the counts are those of one test."""
    with Site(REPRISE) as site:
        site.add_host("a")
        yield site


@pytest.fixture
def host(watched_site):
    return watched_site.hosts["a"]


@pytest.fixture
def desk(host, new_desk):
    return new_desk(host)


@pytest.fixture
def configure(watched_site, host):
    """Restarts the agent with more keys, until the test ends."""
    file = watched_site.config / "reprise.toml"
    usual = file.read_text()

    def configure(keys):
        file.write_text(f"{usual}\n{keys}\n")
        host.agent.restart()

    yield configure
    configure("")

import pytest

from testbed import Site, wait_until
from tests.desk import PATIENCE, REPRISE
from tests.monitoring.scraping import audit


def all_ended(lines):
    changes = [
        one for one in lines if one["audit"] in ("Register", "end") and one["outcome"] == "OK"
    ]
    return "Register" not in {one["what"]["job"]["name"]: one["audit"] for one in changes}.values()


@pytest.fixture(scope="session")
def watched_site():
    """One host, so that the port is its agent's, and the counts are those of one test."""
    with Site(REPRISE) as site:
        site.add_host("a")
        yield site


@pytest.fixture
def host(watched_site):
    """Once its agent has written down the end of an earlier test's jobs."""
    host = watched_site.hosts["a"]
    wait_until(lambda: all_ended(audit(host)), PATIENCE, "an idle agent")
    return host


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

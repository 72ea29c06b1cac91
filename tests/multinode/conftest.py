import pytest

from testbed import Site
from tests.desk import REPRISE
from tests.multinode.group import Group


@pytest.fixture(scope="package")
def hosts():
    """Three, each with a network of its own. A test that harms an agent starts it again."""
    with Site(REPRISE, agent_config='heartbeat = "12s"') as site:
        for name in "abc":
            host = site.add_host(name, own_network=True)
            host.run(["mount", "-t", "tmpfs", "tmpfs", "/tmp"])
        yield list(site.hosts.values())


@pytest.fixture
def group(hosts, new_desk):
    return Group(new_desk(hosts[0]))

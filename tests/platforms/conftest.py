import pytest

from testbed import Site
from tests.desk import REPRISE
from tests.platforms.imitations import OLD_KERNEL_ON_LUSTRE, restart_agent_under


@pytest.fixture
def own_site():
    with Site(REPRISE) as site:
        yield site


@pytest.fixture
def old_host(own_site):
    """Its agent is under a seccomp filter, so it can save only a job that is under none."""
    host = own_site.add_host("old")
    restart_agent_under(host, OLD_KERNEL_ON_LUSTRE)
    return host

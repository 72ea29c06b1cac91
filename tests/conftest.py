import contextlib
import sys

import pytest
import structlog

from testbed import Site
from tests.desk import PRODUCT, REPRISE, Desk

# An agent's thread that outlives its test must not write into the output that the next one reads.
structlog.configure(logger_factory=structlog.PrintLoggerFactory(sys.__stderr__))


def add_hosts(site):
    for name in "ab":
        site.add_host(name).run(["mount", "-t", "tmpfs", "tmpfs", "/tmp"])


@pytest.fixture(scope="session", autouse=True)
def libraries_stay_as_installed():
    """One that is rewritten in place crashes whichever other test's processes have it loaded."""
    written = {library: library.stat().st_mtime_ns for library in PRODUCT.glob("lib/**/*.so")}
    yield
    assert [library for library, at in written.items() if library.stat().st_mtime_ns != at] == []


@pytest.fixture(scope="session")
def site():
    """The hosts "a" and "b", with site agents that no test may disturb."""
    with Site(REPRISE, agent_config='heartbeat = "8s"') as site:
        add_hosts(site)
        yield site


@pytest.fixture(scope="session")
def no_site():
    """The same hosts without agents."""
    with Site() as site:
        add_hosts(site)
        yield site


@pytest.fixture
def new_desk():
    with contextlib.ExitStack() as stack:

        def make(host, user="alice"):
            desk = Desk.new(host, user)
            stack.callback(desk.clear)
            return desk

        yield make


@pytest.fixture
def desk(site, new_desk):
    """An ordinary user under a site agent."""
    return new_desk(site.hosts["a"])


@pytest.fixture
def elsewhere(site, desk):
    """The same user and folder, on a host with another name, uptime, /tmp and /dev/shm."""
    return desk.at(site.hosts["b"])


@pytest.fixture(params=["site", pytest.param("root", marks=pytest.mark.slow), "rootless"])
def any_desk(request, new_desk):
    """Under each kind of agent."""
    hosts = request.getfixturevalue("site" if request.param == "site" else "no_site").hosts
    return new_desk(hosts["a"], "root" if request.param == "root" else "alice")

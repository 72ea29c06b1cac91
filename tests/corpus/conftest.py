import itertools

import pytest

from testbed import Site
from tests.desk import REPRISE
from tests.images import build_images

pytest.register_assert_rewrite("tests.corpus.ordeal")

ADDRESSES = {"a": "192.0.2.1", "b": "192.0.2.2"}

# Both ends of the link are in the site, so nothing leaves it.
_WIRE = """
ip link add eth0 type veth peer name switch
for end in eth0 switch; do ip link set $end addrgenmode none; ip link set $end up; done
echo 127.0.0.1 localhost >/etc/hosts
printf '%s %s\\n' "$@" >>/etc/hosts
"""

# The hosts share one network, which has only the address of the host that is in use.
_BOOT = """
for folder in /tmp /dev/shm; do umount --lazy $folder; mount -t tmpfs tmpfs $folder; done
ip address flush dev eth0
ip address add "$1"/24 dev eth0
"""


@pytest.fixture(scope="package")
def site():
    """Apart from the other tests' site, since these hosts lose their files."""
    with Site(REPRISE) as site:
        for name in ADDRESSES:
            site.add_host(name).run(["mount", "-t", "tmpfs", "tmpfs", "/tmp"])
        table = [word for name, address in ADDRESSES.items() for word in (address, name)]
        site.hosts["a"].run(["sh", "-ec", _WIRE, "sh", *table])
        yield site


@pytest.fixture
def hosts(site):
    """Each differs from the last in name, address and uptime, with an empty /tmp and /dev/shm."""

    def booted(host):
        host.run(["sh", "-ec", _BOOT, "sh", ADDRESSES[host.name]])
        return host

    return map(booted, itertools.cycle(site.hosts.values()))


@pytest.fixture(scope="package")
def images(site):
    return build_images(site.hosts["a"])

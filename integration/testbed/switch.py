"""The switch between those hosts of a site that have a network of their own. It has no uplink."""

_NETWORK = "192.0.2"

_PLUG = """
ip link show switch >/dev/null 2>&1 || {{ ip link add switch type bridge; ip link set switch up; }}
ip link add port{number} master switch up type veth peer name eth0 netns {pid}
"""

_CONFIGURE = """
ip link set lo up
ip address add {address}/24 dev eth0
ip link set eth0 up
"""


def address_of(number: int) -> str:
    return f"{_NETWORK}.{number + 1}"


def plug_script(number: int, pid: int) -> str:
    """For the site's namespaces. `pid` is in the host's, as the site numbers it."""
    return _PLUG.format(number=number, pid=pid)


def configure_script(number: int) -> str:
    """For the host's, once it is plugged in."""
    return _CONFIGURE.format(address=address_of(number))

"""A job's network is its own, leads outside, and leaves nothing behind."""

import subprocess

import pytest

from reprise_agent.group import addresses
from testbed import wait_until
from tests.desk import PATIENCE, PYTHON
from tests.multinode.group import Group

pytestmark = pytest.mark.multinode

TRACKER = """
import socket
server, held = socket.create_server(("c", 7100)), []
print(flush=True)
while True:
    held.append(server.accept())
    held[-1][0].sendall(held[-1][1][0].encode())
"""
CLIENT = """
    import socket
    tracker = socket.create_connection(("c", 7100))
    print(tracker.recv(99).decode())
    pause(0)
    print(tracker.recv(99), socket.create_connection(("c", 7100)).recv(99).decode())
"""
WATCHER = """
import fcntl, os, socket, struct
SIOCGIFFLAGS, IFF_RUNNING, seen, asker = 0x8913, 0x40, set(), socket.socket()
print("watching", flush=True)
while not os.path.exists("go"):
    answer = fcntl.ioctl(asker, SIOCGIFFLAGS, struct.pack("40s", b"job0"))
    seen.add(bool(struct.unpack_from("H", answer, 16)[0] & IFF_RUNNING))
print(seen)
"""


def test_two_jobs_with_the_same_addresses_never_meet_and_the_node_cannot_join(
    group, hosts, new_desk
):
    twin = Group(new_desk(hosts[0])).start(hosts[1::-1])
    group.start(hosts[:2]).advance()
    twin.advance()
    knock = f"import socket; socket.create_connection(('{addresses.address_of(0)}', 7000), 5)"
    assert "unreachable" in group.desk.run([PYTHON, "-c", knock], check=False).stderr
    group.finish()
    twin.finish()


def test_it_reaches_the_outside_from_whichever_node_it_is_on(group, hosts):
    a, b, c = hosts
    tracker = c.popen([PYTHON, "-c", TRACKER], user="bob", stdout=subprocess.PIPE)
    group.desk.started.append(tracker)
    tracker.stdout.readline()
    commands = [group.desk.script(CLIENT), ["sh", "-c", "until [ -e go ]; do sleep 0.1; done"]]

    def start(*where):
        group.parts = [group.start_part(h, n, command=commands[n]) for n, h in enumerate(where)]

    start(a, b)
    group.desk.reach(group.parts[0], 0)
    group.evict()
    start(b, a)
    group.desk.write("go")
    group.expect(0)
    assert group.desk.read("out-0") == "192.0.2.1\nb'' 192.0.2.2\n"


def test_its_interface_never_seems_unplugged(group, hosts):
    """A library that chose its interface at such a moment would keep to the loopback for good."""

    def start(*where):
        command = [PYTHON, "-c", WATCHER]
        group.parts = [group.start_part(h, n, command=command) for n, h in enumerate(where)]

    start(*hosts[:2])
    for part in group.parts:
        part.wait_for("watching")
    group.evict()
    start(*hosts[1::-1])
    group.desk.write("go")
    group.expect(0)
    assert [group.desk.read(f"out-{n}") for n in (0, 1)] == ["watching\n{True}\n"] * 2


def test_nothing_is_left_on_a_node_when_all_of_reprise_is_killed(group, hosts):
    host = hosts[0]

    def traces():
        outlets = host.run(["pgrep", "--full", "--count", "netns-type=tap[f]d"], check=False)
        network = "ip -br link; ip route; ss -Huan; cat /etc/hosts"
        return host.run(["sh", "-c", network]).stdout, int(outlets.stdout)

    wait_until(lambda: ":789" not in (found := traces())[0] and not found[1], PATIENCE, "quiet")
    before = traces()
    group.start(hosts[:2]).advance()
    assert traces()[1] == 2
    host.agent.kill()
    for part in group.parts:
        part.kill()
    try:
        wait_until(lambda: traces() == before, PATIENCE, "the network to go")
    finally:
        host.agent.start()


def test_a_peers_name_hides_the_nodes_own_line_for_it():
    names = [addresses.names_of("n1.example.org", "gpu1"), addresses.names_of("n2", "", "a b")]
    present = "127.0.0.1 localhost\n127.0.1.1 N1 other # n2\n10.0.0.2 n2\n"
    assert addresses.hosts_file(names, present).splitlines() == [
        "198.19.0.1 n1.example.org n1 gpu1",
        "198.19.0.2 n2",
        "127.0.0.1 localhost",
        "127.0.1.1 other",
    ]


def test_a_pod_is_known_by_each_length_of_its_name():
    found = addresses.qualified("t-0", "10.1.0.7\tt-0.t.ns.svc\tt-0\n")
    assert found == ["t-0.t", "t-0.t.ns", "t-0.t.ns.svc"]

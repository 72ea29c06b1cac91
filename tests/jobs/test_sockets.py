"""Connections inside the job survive; those to the outside end as connections do."""

import contextlib

import pytest

from tests.desk import PYTHON

SERVER = """
import socket, sys
servers = [socket.create_server(("127.0.0.1", 0)), socket.socket(socket.AF_UNIX)]
servers[1].bind("stream"); servers[1].listen()
log = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM); log.bind("datagram")
print(servers[0].getsockname()[1], flush=True)
kept = [server.accept() for server in servers]
for connection, _ in kept:
    while data := connection.recv(9): connection.sendall(data)
"""


@contextlib.contextmanager
def address_for_now(desk, address):
    desk.host.run(["ip", "address", "add", f"{address}/32", "dev", "lo"])
    try:
        yield
    finally:
        desk.host.run(["ip", "address", "del", f"{address}/32", "dev", "lo"])


@pytest.mark.parametrize("host", ["127.0.0.1", "::1", "10.9.8.7"])
def test_a_connection_keeps_every_byte_in_flight_and_the_listener_listens(desk, elsewhere, host):
    """The last address is the old node's own, which the new one lacks."""
    job = desk.script(f"""
        import hashlib, random, socket
        family = socket.AF_INET6 if ":" in "{host}" else socket.AF_INET
        listener = socket.create_server(("{host}", 0), family=family)
        port = listener.getsockname()[1]
        ends = [socket.create_connection(("{host}", port)), listener.accept()[0]]
        data, sent = random.Random(0).randbytes(32 << 20), []
        for end in ends:  # Until both queues are full, both ways.
            end.setblocking(False); count = 0
            try:
                while True: count += end.send(data[count:count + 65536])
            except BlockingIOError:
                sent.append(count); end.setblocking(True)
        pause(0)
        pause(1)
        for count, end, other in zip(sent, ends[::-1], ends):
            print(end.recv(count, socket.MSG_WAITALL) == data[:count])
            other.sendall(b"more"); print(end.recv(4))
        socket.create_connection(("::1" if ":" in "{host}" else "127.0.0.1", port)).send(b"new")
        print(listener.accept()[0].recv(3))
    """)
    with address_for_now(desk, "10.9.8.7"):
        desk.reach(desk.start(job), 0).evict()
    elsewhere.reach(elsewhere.start(job), 1).evict()
    desk.finish(job)
    assert desk.read("out") == "True\nb'more'\nTrue\nb'more'\nb'new'\n"
    assert desk.read("starts") == "x"


def test_half_closed_and_unix_connections_keep_what_was_sent(desk, elsewhere):
    job = desk.script("""
        import socket
        listener = socket.create_server(("127.0.0.1", 0))
        pair = lambda: (socket.create_connection(listener.getsockname()), listener.accept()[0])
        closed, half, unix = pair(), pair(), socket.socketpair()
        for sender, _ in (closed, half, unix): sender.send(b"last words")
        closed[0].close(); half[0].shutdown(socket.SHUT_WR)
        pause(0)
        print(closed[1].recv(99), closed[1].recv(99), half[1].recv(99), half[1].recv(99))
        half[1].send(b"reply"); print(half[0].recv(99), unix[1].recv(99))
    """)
    desk.reach(desk.start(job), 0).evict()
    elsewhere.finish(job)
    desk.assert_continued(job)


def test_outside_connections_outlast_a_checkpoint_and_drop_at_a_restore(any_desk):
    desk = any_desk
    server = desk.host.popen([PYTHON, "-c", SERVER], user=desk.user, cwd=desk.folder, stdout=-1)
    desk.started.append(server)
    job = desk.script(f"""
        import socket
        tcp = socket.create_connection(("127.0.0.1", {int(server.stdout.readline())}))
        unix = socket.socket(socket.AF_UNIX); unix.connect("stream")
        log = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM); log.connect("datagram")
        pause(0)
        tcp.send(b"echo"); print(tcp.recv(9))
        pause(1)
        print(tcp.recv(9), unix.recv(9))
        for connection in (tcp, unix, log):
            try: connection.send(b"x")
            except OSError as error: print(error.strerror)
    """)
    running = desk.reach(desk.start(job), 0)
    desk.checkpoint()
    desk.reach(running, 1).evict()
    server.kill()
    desk.finish(job)
    assert desk.read("out").splitlines() == [
        *("b'echo'", "b'' b''", "Broken pipe", "Broken pipe"),
        "Transport endpoint is not connected",
    ]


def test_a_port_that_is_taken_is_named(desk):
    job = desk.script("""
        import socket
        listener = socket.create_server(("", 0)); print(listener.getsockname()[1]); pause(0)
    """)
    desk.reach(desk.start(job), 0).evict()
    port = int(desk.read("out"))
    take = f"import socket; s = socket.create_server(('', {port})); print(flush=True); s.accept()"
    rival = desk.host.popen([PYTHON, "-c", take], stdout=-1)
    desk.started.append(rival)
    rival.stdout.readline()
    assert f"port {port}" in desk.start(job).expect(125).said
    rival.kill()
    rival.wait()
    desk.finish(job)
    assert desk.read("starts") == "x"


def test_a_stop_leaves_no_connection_to_keep_the_jobs_port(desk):
    job = desk.script("""
        import socket
        (listener := socket.socket()).bind(("127.0.0.1", 0))
        listener.listen()
        ends = [socket.create_connection(listener.getsockname()), listener.accept()[0]]
        ends += [socket.create_connection(listener.getsockname()), listener.accept()[0]]
        os.dup2(ends[2].fileno(), 99), ends[2].close()  # Whichever end is closed first.
        print(listener.getsockname()[1])
        pause(0)
    """)
    desk.reach(desk.start(job), 0).evict()
    assert f":{desk.read('out').strip()} " not in desk.host.run(["ss", "-Htan"]).stdout
    desk.finish(job)
    assert desk.read("starts") == "x"

"""What CRIU by itself would drop, or could not put back. Each job moves twice."""

import pytest

from tests.desk import PYTHON
from tests.jobs.test_sockets import address_for_now

LIBC = "import ctypes, socket, struct; libc = ctypes.CDLL(None, use_errno=True)"


def moved_twice(desk, elsewhere, job):
    """With a checkpoint that lets it go on, which must change nothing either."""
    running = desk.reach(desk.start(job), 0)
    desk.checkpoint()
    running.evict()
    elsewhere.reach(elsewhere.start(job), 1).evict()
    desk.finish(job)
    assert desk.read("starts") == "x"
    return desk.read("out").splitlines()


@pytest.fixture(params=["site", pytest.param("rootless", marks=pytest.mark.slow)])
def desks(request, new_desk):
    hosts = request.getfixturevalue("site" if request.param == "site" else "no_site").hosts
    desk = new_desk(hosts["a"])
    return desk, desk.at(hosts["b"])


def test_system_v_objects_travel_and_leave_the_node(desks):
    desk, elsewhere = desks
    job = desk.script(f"""
        {LIBC}
        libc.shmat.restype = ctypes.c_void_p
        key = os.getpid() + 5000
        named, doomed, loose = (libc.shmget(k, 1 << 20, 0o1600) for k in (key, 0, 0))
        at = {{id: libc.shmat(id, None, 0) for id in (named, doomed, loose)}}
        word = lambda address: ctypes.c_long.from_address(address)
        word(at[doomed]).value, word(at[loose]).value = 5, 7
        libc.shmctl(doomed, 0, None), libc.shmdt(ctypes.c_void_p(at[loose]))
        semaphores, queue = libc.semget(0, 2, 0o1600), libc.msgget(0, 0o1600)
        libc.semop(semaphores, struct.pack("Hhh", 1, 3, 0), 1)
        libc.msgsnd(queue, struct.pack("l5s", 9, b"hello"), 5, 0)
        open("ids", "w").write(f"{{named}} {{loose}} {{semaphores}} {{queue}}")
        if not (child := os.fork()):
            libc.semop(semaphores, struct.pack("Hhh", 0, -1, 0), 1)  # It waits across both moves.
            word(at[named]).value += 41
            os._exit(0)
        pause(0), pause(1)
        libc.semop(semaphores, struct.pack("Hhh", 0, 1, 0), 1), os.wait()
        print(word(libc.shmat(libc.shmget(key, 0, 0), None, 0)).value, word(at[doomed]).value)
        print(word(libc.shmat(loose, None, 0)).value, libc.semctl(semaphores, 1, 12))
        box = ctypes.create_string_buffer(16)
        print(libc.msgrcv(queue, box, 8, 0, 0o4000), struct.unpack("l5s3x", box.raw))
        print(libc.shmdt(ctypes.c_void_p(at[doomed])), libc.shmctl(doomed, 2, bytes(256)))
    """)
    others = desk.host.run(["ipcmk", "--semaphore=1", "--queue", "--shmem=99", "--mode=600"])
    assert moved_twice(desk, elsewhere, job) == ["41 5", "7 3", "5 (9, b'hello')", "0 -1"]
    left = desk.host.run(["ipcs"]).stdout
    assert desk.user not in left
    assert all(line.split()[-1] in left for line in others.stdout.splitlines())


def test_eventfds_ptys_and_files_in_proc(desks):
    desk, elsewhere = desks
    job = desk.script(f"""
        {LIBC}
        import mmap, select, subprocess, threading, tty
        tokens, large = os.eventfd(3, os.EFD_SEMAPHORE | os.EFD_NONBLOCK), os.eventfd(0)
        os.eventfd_write(large, 1 << 40)
        (events := select.epoll()).register(tokens, select.EPOLLIN)

        ptys = [os.openpty() for _ in range(40)]
        for fd in (fd for pair in ptys[1:-1] for fd in pair): os.close(fd)
        (master, slave), name = ptys[-1], os.ttyname(ptys[-1][1])
        tty.setraw(slave)
        cat = subprocess.Popen(["cat"], stdin=slave, stdout=slave)

        (worker := threading.Thread(target=time.sleep, args=[999], daemon=True)).start()
        own = os.open(f"/proc/self/task/{{worker.native_id}}/stat", os.O_RDONLY)
        outsider = open("/proc/1/cmdline")
        def watch_itself(): global ended; ended = open("/proc/thread-self/stat")
        (brief := threading.Thread(target=watch_itself)).start(); brief.join()

        server, client = socket.socket(socket.AF_UNIX), socket.socket(socket.AF_UNIX)
        server.bind(path := os.path.abspath("gone.sock")), server.listen(), client.connect(path)
        peer = server.accept()[0]
        os.unlink(path)

        vast = mmap.mmap(-1, 16 << 40, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x4000)
        vast[0], vast[9 << 40] = 1, 2
        pause(0), pause(1)

        print(len(events.poll(0)), os.eventfd_read(tokens), os.get_blocking(tokens))
        print(os.eventfd_read(large) == 1 << 40)
        os.write(master, b"a"); print(os.read(master, 1), os.ttyname(slave) == name)
        os.write(os.open(name, os.O_WRONLY | os.O_NOCTTY), b"b"); print(os.read(master, 1))
        print(int(os.pread(own, 999, 0).split()[0]) == worker.native_id, os.get_inheritable(own))
        client.send(b"c"); print(peer.recv(1), os.path.exists(path), vast[0], vast[9 << 40])
        cat.kill()
    """)
    hold = "import os, time; [os.openpty() for _ in range(60)]; print(flush=True); time.sleep(999)"
    desk.started.append(rival := elsewhere.host.popen([PYTHON, "-c", hold], stdout=-1))
    rival.stdout.readline()
    moved_twice(desk, elsewhere, job)
    desk.assert_continued(job)


def test_what_waits_in_ptys(desks):
    desk, elsewhere = desks
    job = desk.script("""
        import contextlib, select
        printed, typed, full, left = (os.openpty() for _ in range(4))
        os.write(printed[1], b"one\\ntwo\\n")
        os.write(typed[0], b"cmx\\x7fd\\rend\\x04half")
        while not os.read(typed[0], 99).endswith(b"f"): pass  # The echo.
        os.write(left[1], b"bye\\n"), os.close(left[1])
        os.set_blocking(full[1], False)
        sent = b""
        while select.select([], [full[1]], [], 0.5)[1]:
            with contextlib.suppress(BlockingIOError):
                sent += (word := b"%06d " % len(sent))[:os.write(full[1], word)]
        pause(0), pause(1)
        print(os.read(printed[0], 99), os.read(left[0], 99))
        print(select.select([typed[0]], [], [], 0)[0], os.write(typed[0], b"\\x7ft\\n"))
        print([os.read(typed[1], 99) for _ in range(3)])
        os.close(full[1])
        got = b""
        with contextlib.suppress(OSError):
            while more := os.read(full[0], 999): got += more
        print(got == sent, len(sent) > 1 << 14)
    """)
    assert moved_twice(desk, elsewhere, job) == [
        r"b'one\r\ntwo\r\n' b'bye\r\n'",
        *("[] 3", r"[b'cmd\n', b'end', b'halt\n']", "True True"),
    ]


def test_datagrams_socket_options_and_groups(desks):
    desk, elsewhere = desks
    job = desk.script(f"""
        {LIBC}
        udp = lambda family=socket.AF_INET: socket.socket(family, socket.SOCK_DGRAM)
        receiver, sender, closed, both = udp(), udp(), udp(), udp(socket.AF_INET6)
        receiver.bind(("127.0.0.1", 0)), both.bind(("::", 0)), receiver.settimeout(30)
        for data in (b"one", b"two" * 999): sender.sendto(data, receiver.getsockname())
        closed.sendto(b"three", receiver.getsockname())
        sender.sendto(b"four", ("127.0.0.1", both.getsockname()[1]))
        ports = [sender.getsockname()[1]] * 2 + [closed.getsockname()[1]]; closed.close()

        bound, connected = udp(), udp()
        bound.bind(("10.9.8.6", 0)), connected.connect(bound.getsockname()), connected.send(b"old")

        group = socket.inet_aton("239.1.2.3") + (lo := socket.inet_aton("127.0.0.1"))
        (member := udp()).bind(("", 0))
        member.setsockopt(0, socket.IP_ADD_MEMBERSHIP, group)
        member.setsockopt(0, socket.IP_MULTICAST_TTL, 9)
        (tcp := socket.socket()).setsockopt(6, socket.TCP_USER_TIMEOUT, 1234)
        pause(0), pause(1)

        for port in ports:
            data, source = receiver.recvfrom(9999)
            print(data[:5], len(data), source == ("127.0.0.1", port))
        receiver.setblocking(False), print(libc.recv(receiver.fileno(), bytes(9), 9, 0))
        print(both.recv(9, socket.MSG_DONTWAIT))
        connected.send(b"new"), print(bound.recv(9, socket.MSG_DONTWAIT), bound.recv(9))
        (caller := udp()).setsockopt(0, socket.IP_MULTICAST_IF, lo)
        caller.sendto(b"all", ("239.1.2.3", member.getsockname()[1]))
        print(member.recv(9, socket.MSG_DONTWAIT), member.getsockopt(0, socket.IP_MULTICAST_TTL))
        print(tcp.getsockopt(6, socket.TCP_USER_TIMEOUT))
    """)
    with address_for_now(desk, "10.9.8.6"):
        running = desk.reach(desk.start(job), 0)
        desk.checkpoint()
        running.evict()
    elsewhere.reach(elsewhere.start(job), 1).evict()
    desk.finish(job)
    assert desk.read("out").splitlines() == [
        *("b'one' 3 True", "b'twotw' 2997 True", "b'three' 5 True", "-1", "b'four'"),
        *("b'old' b'new'", "b'all' 9", "1234"),
    ]
    assert desk.read("starts") == "x"


CLOSING = """
    import socket
    listener = socket.create_server(("127.0.0.1", 0))
    pair = lambda: (socket.create_connection(listener.getsockname()), listener.accept()[0])
    half = [pair() for _ in range(%d)]
    for client, _ in half: client.send(b"ask"), client.shutdown(socket.SHUT_WR)
"""


def test_connections_in_every_state_of_closing(desk, elsewhere):
    job = desk.script(
        CLOSING % 20
        + """
    def fill(end):
        end.setblocking(False); count = 0
        try:
            while True: count += end.send(bytes(1 << 16))
        except BlockingIOError:
            end.setblocking(True); end.shutdown(socket.SHUT_WR)
        return count
    drained = lambda end: sum(map(len, iter(lambda: end.recv(1 << 20), b"")))
    unacknowledged, last, both, ended = pair(), pair(), pair(), pair()
    last[0].shutdown(socket.SHUT_WR), last[1].recv(1)
    waiting = [(fill(unacknowledged[0]), unacknowledged[1]), (fill(last[1]), last[0])]
    waiting += [(fill(both[0]), both[1]), (fill(both[1]), both[0])]
    ended[0].shutdown(socket.SHUT_WR), ended[1].recv(1), ended[1].send(b"bye"), ended[1].close()
    if not os.fork():  # The ends are then restored by two processes.
        for client, _ in half: client.close()
        while not os.path.exists("go"): time.sleep(0.01)
        for _, server in half: server.send(server.recv(9) + server.recv(9) + b"ed")
        os._exit(0)
    for _, server in half: server.close()
    pause(0), pause(1)
    print({client.recv(9) for client, _ in half}, [drained(end) == n for n, end in waiting])
    print(ended[0].recv(9), ended[0].recv(9))
    """
    )
    assert moved_twice(desk, elsewhere, job) == [f"{ {b'asked'} } {[True] * 4}", "b'bye' b''"]


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_half_closed_connections_outlast_a_hundred_restores(desk, elsewhere):
    job = desk.script(
        CLOSING % 1
        + """
    ((client, server),), (ask, asked) = half, pair()
    if not os.fork():
        client.close(), ask.close()
        while request := asked.recv(1): server.send(request)
        os._exit(0)
    server.close(), asked.close()
    for number in range(100):
        pause(number), ask.send(bytes([number])), print(client.recv(1)[0])
    """
    )
    for number in range(100):
        here = (desk, elsewhere)[number % 2]
        here.reach(here.start(job), number).evict()
    desk.finish(job)
    desk.assert_continued(job)


def test_a_job_that_listens_reaches_itself_by_its_former_names(desks):
    desk, elsewhere = desks
    job = desk.script("""
        import socket
        server, names = socket.create_server(("", 0)), [socket.gethostname()]
        def call(name):
            socket.create_connection((name, server.getsockname()[1]), 30).close()
            server.accept()[0].close()
        pause(0)
        call(names[0]), names.append(socket.gethostname())
        pause(1)
        call(names[1]), print(*names, socket.gethostname())
    """)
    assert moved_twice(desk, elsewhere, job) == ["a b a"]


def test_any_other_job_keeps_the_nodes_hosts(desk, elsewhere):
    job = desk.script("pause(0), pause(1), print(open('/etc/hosts').read())")
    moved_twice(desk, elsewhere, job)
    desk.assert_continued(job)


def test_cpu_time_goes_on(desks):
    job = desks[0].script(f"""
        {LIBC}
        import resource
        def burn(seconds):
            began = time.process_time()
            while time.process_time() < began + seconds: pass
        if not os.fork(): burn(0.4), os._exit(0)
        os.wait()
        def used():
            own, children = (sum(resource.getrusage(who)[:2]) for who in (0, -1))
            return [time.process_time(), libc.clock() / 1e6, own, sum(os.times()[:2]), children]
        for number in range(2):
            burn(0.4)
            before = used()
            pause(number)
            print([old <= new for old, new in zip(before, used())])
        sys.stdout.flush()
        if not os.fork(): print(max(used()) < 0.4, flush=True), os._exit(0)
        os.wait()
    """)
    assert moved_twice(*desks, job) == [str([True] * 5)] * 2 + ["True"]


def test_multipath_tcp_seems_absent(desk, elsewhere):
    job = desk.script(f"""
        {LIBC}
        for number in range(2):
            pause(number), print(libc.socket(2, 1, 262), os.strerror(ctypes.get_errno()))
    """)
    assert moved_twice(desk, elsewhere, job) == ["-1 Protocol not supported"] * 2


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_pools_and_shared_memory_need_no_root(no_site, new_desk, method):
    desk = new_desk(no_site.hosts["a"])
    desk.write("job_work.py", "def add(shared):\n with shared.get_lock(): shared.value += 1")
    job = desk.script(f"""
        import job_work, mmap, multiprocessing, tempfile
        sys.modules["__main__"].__spec__ = None; del sys.modules["__main__"].__file__
        context = multiprocessing.get_context("{method}")
        pool, shared = context.Pool(2), context.Value("i", 1)
        with tempfile.TemporaryFile(dir="/dev/shm") as file:
            file.truncate(8192)
            {LIBC}
            libc.mmap.restype = ctypes.c_void_p
            views = [libc.mmap(None, 4096, 3, 1, file.fileno(), 4096) for _ in range(2)]
        os.ftruncate(memfd := os.memfd_create("both"), 4096)
        mapped = mmap.mmap(memfd, 4096)
        ctypes.memmove(views[0], b"kept", 4)
        for number in range(2):
            pause(number)
            (child := context.Process(target=job_work.add, args=[shared])).start(), child.join()
            ctypes.memmove(views[0] + 4 + number, b"!", 1), os.pwrite(memfd, b"?", number)
            print(pool.map(abs, [-1, -2]), shared.value, ctypes.string_at(views[1]), mapped[:2])
    """)
    moved_twice(desk, desk.at(no_site.hosts["b"]), job)
    desk.assert_continued(job)

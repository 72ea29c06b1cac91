"""A job that leaves a node, or ends, leaves nothing in its /tmp and /dev/shm."""

import pytest

from testbed import Site, wait_until
from tests.conftest import add_hosts
from tests.desk import PATIENCE, REPRISE

JOB = """
    import mmap, multiprocessing, shutil, socket, tempfile
    pool, folder = multiprocessing.Pool(1), tempfile.mkdtemp()
    (listener := socket.socket(socket.AF_UNIX)).bind(f"{folder}/socket"); listener.listen()
    os.mkdir(f"{folder}/inner")
    with open(f"{folder}/inner/closed", "w") as closed: closed.write("kept")
    (segment := open("/dev/shm/segment", "w+b")).truncate(1 << 20)
    (mapped := mmap.mmap(segment.fileno(), 0))[0] = 7
    deleted = tempfile.TemporaryFile(dir="/dev/shm")
    for number in range(3):
        with open(sys.argv[1], "a") as result: result.write(str(number))
        with tempfile.NamedTemporaryFile(dir="/dev/shm"): pause(number)
    print(open(f"{folder}/inner/closed").read(), mapped[0], pool.map(abs, [-1]))
    shutil.rmtree(folder), os.unlink("/dev/shm/segment")
"""


@pytest.fixture(scope="module")
def bare():
    with Site(REPRISE) as site:
        add_hosts(site)
        yield site.hosts


def left_on(host):
    return sorted(host.run(["find", "/tmp", "/dev/shm", "-mindepth", "1"]).stdout.split())


def test_only_what_its_command_names_stays(bare, new_desk):
    desk = new_desk(bare["a"])
    job = [*desk.script(JOB), "/tmp/result"]
    running = desk.reach(desk.start(job), 0)
    desk.checkpoint()
    desk.reach(running, 1).evict()
    assert [path for path in left_on(bare["a"]) if "/.reprise-undo" not in path] == ["/tmp/result"]
    assert not any(path.startswith("/dev/shm") for path in left_on(bare["a"]))
    elsewhere = desk.at(bare["b"])
    running = elsewhere.reach(elsewhere.start(job), 2)
    elsewhere.checkpoint()
    elsewhere.write("go")
    running.expect(0)
    wait_until(lambda: left_on(bare["b"]) == ["/tmp/result"], PATIENCE, "the logs to go")
    assert desk.read("out") == "kept 7 [1]\n"
    assert bare["b"].run(["cat", "/tmp/result"]).stdout == "012"
    for host in bare.values():
        host.run(["find", "/tmp", "-mindepth", "1", "-delete"])


def test_a_folder_that_another_job_may_use_stays(bare, new_desk):
    desk, neighbour = new_desk(bare["a"]), new_desk(bare["a"])
    job = desk.script("os.mkdir('/tmp/cache'); open('/tmp/cache/kernel', 'w').close(); pause(0)")
    running = desk.reach(desk.start(job), 0)
    other = neighbour.reach(neighbour.start(neighbour.script("pause(0)")), 0)
    running.evict()
    assert left_on(bare["a"]) == ["/tmp/cache", "/tmp/cache/kernel"]
    neighbour.write("go")
    other.expect(0)
    desk.reach(desk.start(job), 0).wait_to_say("continuing").evict()
    assert left_on(bare["a"]) == []

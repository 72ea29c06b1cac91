"""A file system that takes a write, and tells only at the sync that it had no room."""

import pytest

from tests.platforms.imitations import ext4

pytestmark = pytest.mark.faults

FILLER = """
    os.chdir("{folder}")
    pause(0)
    file = open("result", "wb", buffering=0)
    file.write(os.urandom(8 << 20))
    file.close()
    pause(1)
    os.unlink("result") if os.path.exists(f"{{HOME}}/tidy") else None
    pause(2)
"""


@pytest.fixture
def thin(own_site, new_desk):
    """A user whose folder has 1 MB of the room that it promises."""
    desk = new_desk(own_site.add_host("a"))
    with ext4(desk.host, room="1m") as folder:
        yield desk, folder


def test_no_checkpoint_counts_a_lost_write_as_written(thin):
    desk, folder = thin
    running = desk.reach(desk.start(desk.script(FILLER.format(folder=folder))), 0)
    good = desk.checkpoint()
    desk.reach(running, 1)
    for _ in range(2):  # The kernel tells only once.
        said = desk.refused("checkpoint", desk.name, "--stop")
        assert f"{folder}/result lacks some of what the job wrote" in said
    assert [each["sequence"] for each in desk.show()["checkpoints"]] == [good["sequence"]]
    desk.write("tidy")
    desk.reach(running, 2)
    assert desk.checkpoint()["sequence"] > good["sequence"]
    desk.write("go")
    running.expect(0)


@pytest.mark.parametrize("own", [True, False], ids=["its own", "another's"])
def test_a_job_whose_results_are_lost_has_not_finished(thin, own):
    desk, folder = thin
    job = desk.script(FILLER.format(folder=folder) if own else "pause(0)")
    desk.shell(f"mkdir {folder}/work")
    carried = folder if own else f"{folder}/work"
    running = desk.reach(desk.start(job, "--carry", carried), 0)
    desk.checkpoint()
    if not own:
        desk.host.run(["sh", "-c", f"head -c 8M /dev/urandom >{folder}/bobs"], user="bob")
    desk.write("go")
    running.expect(125 if own else 0)
    assert ("result lacks some of" in running.said) == own
    shown = desk.show()
    assert (shown["state"], len(shown["checkpoints"])) == (("finished", 0), ("interrupted", 1))[own]


def test_a_file_that_lost_writes_goes_back_whatever_became_of_it(thin):
    """A file server stamps it again at each try, after the job's last call."""
    desk, folder = thin
    job = desk.script(
        FILLER.format(folder=folder).replace("8 << 20", 'int(open(f"{HOME}/size").read())')
    )
    desk.write("size", str(8 << 20))
    desk.shell(f"touch {folder}/result")
    running = desk.reach(desk.start(job), 0)
    desk.checkpoint()
    desk.reach(running, 1)
    desk.refused("checkpoint", desk.name)
    desk.host.run(["truncate", "--size=4096", f"{folder}/result"])
    desk.crash(running)
    desk.host.run(["mount", "-o", "remount,size=32m", f"{folder}/../backing"])
    desk.host.run(["sh", "-c", f"sync -f {folder}; sync {folder} {folder}/*"], check=False)
    desk.write("size", "7")
    desk.finish(job)
    assert desk.shell(f"stat -c %s {folder}/result").stdout == "7\n"
    assert desk.read("starts") == "x"

"""The log's own faults: damage, a full disk, an older checkpoint, and what it leaves behind."""

import pytest

from testbed import wait_until
from tests.desk import PATIENCE
from tests.undo.crashes import assert_as_uninterrupted, crashed, lose_node, shell
from tests.undo.test_others import ACCEPT, refused

pytestmark = pytest.mark.faults

STEPS = """
    echo 0 >count; mkdir at--1
    for step in 0 1 2 3; do
        echo $(($(cat count) + 1)) >next; mv next count; echo $step >>log
        mv at-$((step - 1)) at-$step; echo $step >at-$step/$step; rm -f at-$step/$((step - 2))
        pause $step
    done
    cat count
"""


def test_an_older_checkpoint_has_its_own_stretch_of_the_log(desk):
    job = shell(desk, STEPS)
    running = desk.start(job)
    for pause in (0, 1):
        desk.reach(running, pause)
        newest = desk.checkpoint()["sequence"]
    desk.crash(desk.reach(running, 3))
    (manifest,) = desk.stored(f"checkpoints/*{newest}.manifest")
    whole = manifest.read_bytes()
    manifest.write_bytes(whole[:-1])
    running = desk.start(job).wait_to_say("continuing")
    assert "fell back" in running.said
    desk.crash(running)
    manifest.write_bytes(whole)  # But the files have gone back past it.
    assert "have since gone back" in assert_as_uninterrupted(desk, job, falls_back=True)


@pytest.mark.slow
def test_a_crash_after_a_restore_goes_back_to_the_same_checkpoint(desk, elsewhere):
    job = shell(desk, STEPS)
    crashed(desk, job)
    elsewhere.crash(elsewhere.reach(elsewhere.start(job).wait_to_say("continuing"), 2))
    assert_as_uninterrupted(desk, job)


@pytest.mark.slow
def test_a_log_that_was_altered_or_removed_is_refused(desk):
    job = shell(desk, STEPS)
    crashed(desk, job)
    (log,) = desk.stored("files/*")
    whole = log.read_bytes()
    for at in (3, 25, len(whole) // 2, len(whole) - 1):
        log.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        assert f"{log.name} was altered" in refused(desk, job)
    log.rename(aside := log.with_name("aside"))
    assert f"{log.name} cannot be read" in refused(desk, job)
    aside.rename(log).write_bytes(whole)
    assert_as_uninterrupted(desk, job)


@pytest.mark.slow
@pytest.mark.parametrize("filler", ["the log", "the job"])
def test_a_full_disk_fails_no_call_that_had_room_without_the_log(desk, filler):
    disk = f"/run/{desk.name}"
    desk.host.run(["sh", "-ec", f"mkdir {disk}; mount -t tmpfs -o size=10M,mode=1777 x {disk}"])
    again = "dd if=/dev/urandom of=big bs=1M count=6 status=none"
    step = f"{again} conv=notrunc" if filler == "the log" else f"rm big; {again}"
    job = shell(desk, f"cd {disk}; {again}; pause 0; {step}; pause 1; stat -c %s big")
    crashed(desk, job).wait_to_say("cannot be undone")
    assert ".reprise-undo-" in refused(desk, job)
    desk.finish(job, ACCEPT)
    assert desk.read("out") == f"{6 << 20}\n"


@pytest.mark.slow
def test_logs_go_with_their_checkpoints_and_the_undone_with_the_job(desk):
    disk = desk.host.path("/dev/shm")
    job = shell(desk, f"mkdir /dev/shm/{desk.name}; cd /dev/shm/{desk.name}\n{STEPS}")
    running, others = desk.start(job), set(disk.glob(".reprise-undo-*/*"))

    def logs():
        folders = set(disk.glob(".reprise-undo-*/*")) - others
        return {int(log.name[:8]) for folder in folders for log in folder.glob("0*")}

    for pause in range(3):
        desk.reach(running, pause)
        desk.checkpoint()
    desk.reach(running, 3)
    kept = {checkpoint["sequence"] for checkpoint in desk.show()["checkpoints"]}
    wait_until(lambda: logs() == kept, PATIENCE, "the oldest log to go")
    desk.crash(running)
    desk.finish(job)
    assert (logs(), desk.stored("files/0*"), desk.stored("undo/0*")) == (set(), [], [])
    assert "KEPT AS" in desk.reprise("undone", desk.name).stdout
    folder = desk.stored("key")[0].parent
    desk.reprise("rm", desk.name)
    assert (set(disk.glob(".reprise-undo-*/*")), folder.exists()) == (others, False)


def test_a_tracer_that_writes_is_not_held_up_by_the_process_that_it_has_stopped(desk):
    job = shell(desk, "pause 0; strace -o trace mkdir made; pause 1")
    said = crashed(desk, job).said
    assert "it was stopped or traced" in said
    assert "it was stopped or traced" in refused(desk, job)


@pytest.mark.slow
def test_a_restore_that_is_taken_back_leaves_unrecorded_changes_the_jobs(desk):
    """They are known by their ctime, which moving them away and back has changed."""
    job = desk.script("""
        import signal
        data = open("data", "w+"); data.write("input"); data.flush(); open("log", "w").write("0")
        pause(0)
        is_first = not os.path.exists("go")
        recorder = is_first and int(open(f"/proc/{os.getppid()}/stat").read().split()[3])
        open("log", "a").write("1"); time.sleep(0.2)
        for n in range(200):
            open(f"burst-{n}", "x").close()
        open("log", "a").write("2"); open("paused-1", "x").close()
        if is_first:
            os.kill(recorder, signal.SIGSTOP); signal.pause()
    """)
    crashed(desk, job, crash=lose_node)
    desk.write("data", "other")
    for _ in range(2):
        assert "data was rewritten" in desk.start(job).expect(125).said
    desk.write("data", "input")
    assert_as_uninterrupted(desk, job)

"""What others write stays. If that is in the way, or a change was missed, a restore refuses."""

import pytest

from tests.undo.crashes import crashed, give, shell, undone

pytestmark = pytest.mark.faults

ACCEPT = "--accept-changed-files"
APPENDS = """
    for step in range(3):
        with open("log", "a") as log: log.write(f"step {step}\\n")
        print("out", step)
        pause(step)
"""


def refused(desk, job):
    said = desk.start(job).expect(125).said
    assert ACCEPT in said
    return said


@pytest.mark.slow
def test_a_file_that_the_job_only_reads_is_left_alone(desk):
    desk.write("tasks", "one\n")
    job = desk.script("tasks = open('tasks'); pause(0); pause(1); print(tasks.read().split())")
    crashed(desk, job, between=lambda: desk.shell("echo two >>tasks"))
    desk.finish(job)
    assert (desk.read("tasks"), desk.read("out")) == ("one\ntwo\n", "['one', 'two']\n")


def test_a_shared_log_and_shared_output_keep_all_that_others_append(desk, elsewhere, crash):
    job = desk.script(APPENDS)
    running = desk.reach(desk.start(job), 0)
    desk.checkpoint()
    elsewhere.shell("echo 'step 1' | tee -a log >>out")  # Just like the job's own.
    desk.reach(running, 1).wait_for("out 1")
    elsewhere.shell("echo during | tee -a log >>out")
    crash(desk, running)
    elsewhere.shell("echo after | tee -a log >>out")
    desk.finish(job)
    assert desk.read("log") == "step 0\nstep 1\nduring\nafter\nstep 1\nstep 2\n"
    assert desk.read("out") == "out 0\nstep 1\nduring\nafter\nout 1\nout 2\n"
    assert b"step 1" in undone(desk)["log"]


@pytest.mark.slow
def test_two_jobs_that_share_a_log_crash_together(desk, new_desk):
    desks, runs = [desk, new_desk(desk.host)], []
    text = APPENDS.replace('"log"', f'"{desk.folder}/log"').replace("step {", "{HOME[-8:]} {")
    jobs = [one.script(text) for one in desks]
    for one, job in zip(desks, jobs, strict=True):
        runs.append(one.reach(one.start(job), 0))
        one.checkpoint()
        one.reach(runs[-1], 1)
    for one, running in zip(desks, runs, strict=True):
        one.crash(running)
    for one, job in zip(desks, jobs, strict=True):
        one.finish(job)
    lines = [f"{one.folder.name[-8:]} {step}" for one in desks for step in range(3)]
    assert sorted(desk.read("log").splitlines()) == sorted(lines)


CHANGES = """
    echo 0 >state; echo 0 >gone; echo 0 >moved
    pause 0
    echo 1 >state; rm gone; mv moved away; echo 1 >new; mkdir -p folder
    pause 1
    echo 2 >state
    pause 2
"""


@pytest.mark.parametrize(
    "when",
    [
        "between its writes",
        *(pytest.param(w, marks=pytest.mark.slow) for w in ("while it runs", "after the crash")),
    ],
)
def test_it_refuses_to_undo_what_another_has_changed_since(desk, when):
    job, names = shell(desk, CHANGES), ["state", "gone", "away", "new", "folder/theirs"]

    def change():
        desk.shell("".join(f"echo theirs >{name};" for name in names))

    running = desk.reach(desk.start(job), 0)
    desk.checkpoint()
    desk.reach(running, 1)
    if when != "after the crash":
        change()
    desk.crash(desk.reach(running, 2) if when == "between its writes" else running)
    if when == "after the crash":
        change()
    before = {name: desk.read(name) for name in names}
    for _ in range(2):
        said = refused(desk, job)
        assert [name for name in names if f"/{name} " not in said] == []
    assert {name: desk.read(name) for name in names} == before
    assert ACCEPT in desk.finish(job, ACCEPT).said
    assert (desk.read("folder/theirs"), desk.read("away")) == ("theirs\n", "theirs\n")


@pytest.mark.slow
def test_a_large_input_that_changed_while_the_job_was_stopped(desk):
    desk.shell("head -c 80M /dev/zero >input")
    job = desk.script("held = open('input', 'rb'); pause(0)")
    desk.reach(desk.start(job), 0).evict()
    desk.shell("echo new | dd of=input bs=1 seek=40000000 conv=notrunc")
    assert "/input was rewritten" in refused(desk, job)
    desk.finish(job, ACCEPT)


@pytest.mark.slow
def test_a_database_that_another_changed_while_the_job_was_stopped(desk):
    job = desk.script("""
        import sqlite3
        base = sqlite3.connect("shared.db", isolation_level=None); base.execute("create table t(n)")
        pause(0)
    """)
    desk.reach(desk.start(job), 0).evict()
    desk.shell("sqlite3 shared.db 'insert into t values(7)'")
    assert "/shared.db" in refused(desk, job)
    assert desk.shell("sqlite3 shared.db 'select * from t'").stdout == "7\n"


@pytest.mark.slow
@pytest.mark.parametrize("lives", ["ends at once", "is there at the checkpoint"])
def test_without_a_site_agent_a_static_program_is_a_gap(no_site, new_desk, lives):
    desk = new_desk(no_site.hosts["a"])
    give(desk, "bare.c")
    steps = ["pause 0; ./bare true", "./bare sleep 600 & pause 0"][lives != "ends at once"]
    job = shell(desk, f"{steps}; pause 1; kill %1 2>&- || true")
    running = desk.reach(desk.start(job), 0)
    desk.checkpoint()
    desk.reach(running, 1).wait_to_say("cannot be undone")
    desk.crash(running)
    assert "bypasses the C library" in refused(desk, job)
    desk.start(job, ACCEPT).wait_to_say("continuing").wait_to_say("cannot be undone").evict()
    desk.finish(job)  # A clean stop needs no undoing.
    assert desk.read("starts") == "x"


@pytest.mark.slow
def test_asynchronous_writes_are_a_gap(desk):
    job = desk.script("""
        import ctypes, struct
        libc, context, data = ctypes.CDLL(None), ctypes.c_ulong(), ctypes.create_string_buffer(b"x")
        file = open("data", "wb")
        pause(0)
        libc.syscall(206, 1, ctypes.byref(context))
        block = struct.pack("QIIHhIQQ24x", 0, 0, 0, 1, 0, file.fileno(), ctypes.addressof(data), 1)
        assert libc.syscall(209, context, 1, ctypes.byref(ctypes.c_char_p(block))) == 1
        pause(1)
    """)
    crashed(desk, job).wait_to_say("/data: it is written by asynchronous I/O")
    assert "/data: it is written by asynchronous I/O" in refused(desk, job)


def test_a_renamed_file_is_named_as_its_user_finds_it(desk):
    desk.write("in", "data\n"), desk.write("gone")
    job = shell(desk, "pause 0; mv in done; rm gone; pause 1")
    crashed(desk, job)
    desk.shell("echo edit >>done")
    refusal = desk.start(job).expect(125).said
    assert f"{desk.folder}/done (formerly {desk.folder}/in) was changed" in refusal
    said = desk.finish(job, "--accept-changed-files").said.partition("undid later changes")[2]
    assert {f"{desk.folder}/in", f"{desk.folder}/gone"} <= set(said.split())

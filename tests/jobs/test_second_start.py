"""A person starts a job again: after an edit, with other variables, or after an error."""

import pytest

from testbed import wait_until
from tests.desk import PATIENCE, PYTHON, stages

SEEDED = """
    import model
    pause(0)
    print(os.environ.get("SEED"), model.RATE)
"""


def test_a_difference_is_named_and_the_person_chooses(desk):
    desk.write("model.py", "RATE = 0.1")
    job, first = desk.script(SEEDED), {"SEED": "1", "OLD": "x"}
    desk.reach(desk.start(job, env=first), 0).evict()
    desk.write("model.py", "RATE = 0.001")
    said = desk.start(job, env={"SEED": "hunter2", "NEW": "x"}).expect(125).said
    for line in ("Changed since: model.py", "another value: SEED", "set: NEW", "longer set: OLD"):
        assert f"{line}\n" in said
    assert "--fresh" in said
    assert "--continue" in said
    assert "hunter2" not in said
    assert "contradict" in desk.start(job, "--fresh", "--continue").expect(125).said
    desk.start(job, "--continue").wait_to_say("continuing").evict()
    assert "model.py" in desk.start(job, env=first).expect(125).said
    desk.finish(job, "--continue")
    assert (desk.read("out"), desk.read("starts")) == ("1 0.1\n", "x")


def test_another_login_and_a_touched_file_are_no_difference(desk, elsewhere):
    first = {"TERM": "xterm", "SSH_TTY": "/dev/pts/1", "SHLVL": "1", "TMUX": "a", "LANG": "C"}
    desk.start(stages(1), env=first).wait_for("stage 0").evict()
    desk.write("stages.py", desk.read("stages.py"))
    desk.write("go")
    second = {"TERM": "dumb", "XDG_SESSION_ID": "7", "SLURM_CONF": "/x", "OLDPWD": "/"}
    elsewhere.start(stages(1), env=second).expect(0)
    desk.assert_continued(stages(1))


FRAGILE = """
    pause(0)
    pause(1)
    if os.path.exists("broken"):
        sys.exit(3)
    print("result")
"""


@pytest.fixture
def failed(desk):
    job = desk.script(FRAGILE)
    running = desk.reach(desk.start(job), 0)
    desk.checkpoint()
    for name in ("broken", "go-0", "go-1"):
        desk.write(name)
    running.expect(3)
    desk.shell("rm broken go-0")
    return job


def test_after_an_error_it_is_continued_if_asked(desk, failed):
    desk.finish(failed, "--continue")
    assert (desk.read("out"), desk.read("starts")) == ("result\n", "x")


def test_a_new_start_after_an_error_can_be_taken_back(desk, failed):
    running = desk.start(failed).wait_to_say("--continue would take up")
    wait_until(lambda: desk.read("starts") == "xx", PATIENCE, "the second start")
    desk.crash(running)
    assert "continuing" in desk.finish(failed, "--continue").said
    assert (desk.read("out"), desk.read("starts")) == ("result\n", "xx")


def test_the_failed_runs_checkpoint_goes_once_the_new_one_has_its_own(desk, failed):
    running = desk.start(failed).wait_to_say("from zero")
    wait_until(lambda: desk.read("starts") == "xx", PATIENCE, "the second start")
    assert len(desk.stored("checkpoints/*")) == 1
    running.evict()
    newest = ["00000002.manifest"]
    wait_until(lambda: [p.name for p in desk.stored("checkpoints/*")] == newest, PATIENCE, "one")


@pytest.mark.parametrize("tee", ["tee log", pytest.param("tee -a log", marks=pytest.mark.slow)])
def test_tee_ends_up_with_each_line_once(desk, tee):
    run = f"reprise run --name {desk.name} --time-limit 4s -- {PYTHON} stages.py 3 | {tee}"
    for stage in range(2):
        desk.shell(run)
        desk.write(f"go-{stage}")
    desk.write("go")
    desk.shell(run.replace("--time-limit 4s", ""))
    assert (desk.read("log"), desk.read("starts")) == (desk.uninterrupted(stages(3)), "x")


def test_a_secret_cannot_be_read_in_the_store(any_desk):
    secret = "token-" + "5ecret" * 8
    any_desk.start(stages(1), env={"TOKEN": secret}).wait_for("stage 0").evict()
    files = [path for path in any_desk.stored("**/*") if path.is_file()]
    assert any(path.parent.name == "packs" for path in files)
    assert not any(secret.encode() in path.read_bytes() for path in files)


def test_too_little_address_space_is_named(any_desk):
    run = "reprise run -- sh -c 'echo ${MALLOC_ARENA_MAX-unset} $(ulimit -v)'"
    refused = any_desk.shell(f"ulimit -v 1000000; {run}", check=False)
    assert refused.returncode == 125
    assert "`ulimit -v` is 1000000" in refused.stderr
    assert any_desk.shell(f"ulimit -v 1500000; {run}").stdout == "unset 1500000\n"

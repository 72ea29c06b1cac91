"""Each way to stop a job, and what the next run makes of it."""

import json

from testbed import wait_until
from tests.desk import PATIENCE, PYTHON, stages


def test_a_job_is_evicted_and_restored_again_and_again(any_desk):
    job = stages(4)
    for stage in range(4):
        any_desk.start(job).wait_for(f"stage {stage}").evict()
        any_desk.write(f"go-{stage}")
    assert "continuing" in any_desk.finish(job).said
    any_desk.assert_continued(job)
    shown = any_desk.show()
    assert (shown["state"], shown["runs"], shown["checkpoints"]) == ("finished", 5, [])


def test_checkpoint_lets_the_job_go_on_and_stop_ends_it(any_desk):
    job = stages(2)
    running = any_desk.start(job).wait_for("stage 0")
    assert any_desk.checkpoint()["sequence"] == 1
    any_desk.write("go-0")
    running.wait_for("stage 1")
    assert any_desk.checkpoint("--stop")["sequence"] == 2
    running.expect(85)
    any_desk.finish(job)
    any_desk.assert_continued(job)


def test_a_time_limit_stops_it(desk, elsewhere):
    job = stages(1)
    desk.start(job, "--time-limit", "3s").expect(85)
    assert desk.show()["checkpoints"][0]["reason"] == "deadline"
    elsewhere.finish(job)
    desk.assert_continued(job)


def test_periodic_checkpoints_outlive_a_kill_and_only_two_are_kept(desk):
    job = stages(1)
    running = desk.start(job, "--every", "300ms").wait_for("stage 0")
    first = desk.checkpoint()["sequence"]
    wait_until(
        lambda: desk.show()["checkpoints"][0]["sequence"] > first + 2, PATIENCE, "three more"
    )
    running.kill()
    wait_until(lambda: desk.show()["state"] == "interrupted", PATIENCE, "the release")
    wait_until(lambda: len(desk.stored("checkpoints/*")) == 2, PATIENCE, "the collection")
    desk.finish(job)
    desk.assert_continued(job)
    assert desk.stored("packs/*") == []


def test_a_job_is_reached_from_another_node(desk, elsewhere):
    running = desk.start(stages(1)).wait_for("stage 0")
    assert elsewhere.checkpoint()["node"] == "a"
    assert running.process.poll() is None
    assert elsewhere.checkpoint("--stop")["sequence"] == 2
    running.expect(85)


def test_a_job_with_its_own_store_is_found_by_name_alone(any_desk):
    running = any_desk.start(stages(1), "--store", "my store").wait_for("stage 0")
    any_desk.checkpoint("--stop")
    running.expect(85)
    assert [j["name"] for j in any_desk.json("ls", "--store", "my store")["jobs"]] == [
        any_desk.name
    ]


def test_without_a_name_the_folder_and_the_command_are_the_identity(desk):
    run = f"reprise run --time-limit 3s -- {PYTHON} stages.py"
    assert desk.shell(f"{run} 1 >>out", check=False).returncode == 85
    desk.write("go")
    desk.shell(f"reprise run {PYTHON} stages.py 1 >>out")
    desk.assert_continued(stages(1))


def test_another_command_under_the_same_name_is_refused_until_fresh(desk):
    desk.start(stages(1)).wait_for("stage 0").evict()
    said = desk.refused("run", "--name", desk.name, "--", "echo", "other")
    assert "another command" in said
    assert "stages.py 1" in said
    assert desk.reprise("run", "--name", desk.name, "--fresh", "echo", "new").stdout == "new\n"


def test_a_typo_with_fresh_drops_nothing(desk):
    desk.start(stages(1)).wait_for("stage 0").evict()
    result = desk.reprise("run", "--name", desk.name, "--fresh", "pyhton", check=False)
    assert result.returncode == 127
    assert len(desk.show()["checkpoints"]) == 1


def test_a_finished_name_gets_a_new_run(desk):
    desk.finish(stages(1))
    desk.finish(stages(1))
    assert desk.read("starts") == "xx"


def test_the_clocks_go_on_from_the_checkpoint(desk, elsewhere):
    """The hosts' uptimes are hours apart."""
    script = (
        "import os, time\n"
        "clocks = lambda: [time.monotonic(), time.clock_gettime(time.CLOCK_BOOTTIME)]\n"
        "before = clocks(); print('ready', flush=True)\n"
        "while not os.path.exists('go'): time.sleep(0.01)\n"
        "print([0 < now - then < 600 for now, then in zip(clocks(), before)])"
    )
    job = [PYTHON, "-c", script]
    desk.start(job).wait_for("ready").evict()
    elsewhere.finish(job)
    assert desk.read("out") == "ready\n[True, True]\n"


def test_messages_in_json(desk):
    said = desk.start(stages(1), "--json").wait_for("stage 0").evict().said
    started, stopped = map(json.loads, said.splitlines())
    assert (started["reprise"], stopped["reprise"]) == ("started", "stopped")
    assert stopped["checkpoint"]["logical_bytes"] > 2 << 20


def test_a_name_that_is_run_in_another_folder_is_continued_only_if_asked(desk, new_desk):
    desk.start(stages(1)).wait_for("stage 0").evict()
    other = new_desk(desk.host)
    other.name = desk.name
    desk.write("go")
    assert f"another folder: {desk.folder}" in other.start(stages(1)).expect(125).said
    assert f"was started in {desk.folder}" in other.start(stages(1), "--continue").expect(0).said
    assert desk.show()["directory"] == str(desk.folder)

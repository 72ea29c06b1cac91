"""Bad input, damage, full disks and kills: a clear message, and nothing lost."""

import json
import signal

import pytest

from testbed import Site, wait_until
from tests.desk import OBSTACLE, PATIENCE, REPRISE, stages

pytestmark = pytest.mark.faults

INCOMPRESSIBLE = "memory = bytearray(os.urandom(20 << 20)); print('one'); pause(0); print('two')"
# Beyond what a worker's buffers hold, so that CRIU is at work for as long as the store is slow.
GROWING = "pause(0); memory = os.urandom(200 << 20); print('one'); pause(1); print('two')"


@pytest.fixture
def own_host():
    """With an agent that the test may kill."""
    with Site(REPRISE, agent_config='heartbeat = "4s"') as site:
        site.add_host("b")
        yield site.add_host("a"), site.hosts["b"]


def flip(path):
    with path.open("r+b") as file:
        file.seek(100)
        byte = file.read(1)
        file.seek(100)
        file.write(bytes([byte[0] ^ 1]))


def ask_in_background(desk, *flags):
    argv = [REPRISE, "checkpoint", desk.name, *flags]
    desk.started.append(desk.host.popen(argv, user=desk.user, stdout=-1, stderr=-1))


def catch_writing(desk, evict):
    """Returns CRIU's pid, once the checkpoint that `evict` starts has a pack in the store."""
    status = desk.host.path(f"/proc/{desk.show()['init_pid']}/status")
    packs = desk.stored("key")[0].with_name("packs")
    earlier = set(packs.glob("*"))
    evict()
    wait_until(lambda: set(packs.glob("*")) - earlier, PATIENCE, "the write")
    criu = int(status.read_text().partition("TracerPid:")[2].split()[0])
    assert criu
    return criu


def worker_of(desk, pid):
    while b"reprise_agent.worker" not in desk.host.path(f"/proc/{pid}/cmdline").read_bytes():
        pid = int(
            desk.host.path(f"/proc/{pid}/status").read_text().partition("PPid:")[2].split()[0]
        )
    return pid


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--time-limit", "soon"], "--time-limit"),
        (["--every", "-5m"], "--every"),
        (["--max-bandwidth", "0"], "--max-bandwidth"),
        (["--name", "a\nb"], "--name"),
        (["--no-such-flag"], "--no-such-flag"),
        (["--store", "/usr/store"], "/usr/store"),
        (["--store", "stages.py"], "stages.py"),
        (["--store", "s3:/bucket"], "two slashes"),
        (["--json", "--every", "x"], '{"reprise": "error"'),
    ],
)
def test_bad_input_is_refused_before_the_job_starts(desk, flags, named):
    assert named in desk.refused("run", *flags, "--", "touch", "ran")
    assert not (desk.folder / "ran").exists()


def test_no_command_and_no_such_job(desk):
    assert "no command" in desk.refused("run")
    assert "/dev/fd/63" in desk.shell("reprise run cat <(echo)", check=False).stderr
    for verb in ("checkpoint", "show", "verify", "rm", "doctor"):
        assert '"nothing"' in desk.refused(verb, "nothing")


def test_a_name_stays_text(desk):
    desk.name = "../$(a b)/é*"
    desk.start(stages(1)).wait_for("stage 0").evict()
    assert desk.name in desk.reprise("ls").stdout
    assert "whole" in desk.reprise("verify", desk.name).stdout
    desk.reprise("rm", desk.name)
    assert desk.name not in desk.reprise("ls").stdout


def test_a_full_store_fails_the_checkpoint_and_the_job_runs_on(desk):
    store = desk.folder / "small"
    store.mkdir()
    desk.host.run(["mount", "-t", "tmpfs", "-o", "size=12m", "tmpfs", store])
    job = desk.script(INCOMPRESSIBLE)
    running = desk.reach(desk.start(job, "--store", store), 0)
    assert "full" in desk.refused("checkpoint", desk.name, "--stop")
    desk.write("go")
    running.expect(0)
    desk.assert_continued(job)


SAVES_ITSELF = f"""
    import signal
    signal.signal(signal.SIGTERM, lambda *_: (open("own", "w").close(), os._exit(0)))
    pause(0)
    if os.path.exists("unsavable"):
        {OBSTACLE}
    pause(1)
    print("done")
"""


def test_a_job_that_cannot_be_saved_gets_its_sigterm_and_has_not_finished(desk):
    job = desk.script(SAVES_ITSELF)
    running = desk.reach(desk.start(job), 0)
    desk.checkpoint()
    unsavable = desk.write("unsavable")
    desk.reach(running, 1).process.terminate()
    assert "gets the SIGTERM itself" in running.expect(143).said
    assert (desk.folder / "own").exists()
    assert (desk.show()["state"], len(desk.show()["checkpoints"])) == ("interrupted", 1)
    unsavable.unlink()
    desk.finish(job)
    desk.assert_continued(job)


def test_damage_is_named_and_the_older_checkpoint_is_used(desk):
    job = stages(2)
    running = desk.start(job).wait_for("stage 0")
    desk.checkpoint()
    desk.write("go-0")
    running.wait_for("stage 1").evict()
    for pack in desk.stored("packs/00000002-*"):
        flip(pack)
    verdict = desk.reprise("verify", desk.name, "--json", check=False)
    assert verdict.returncode == 1
    assert [c["ok"] for c in json.loads(verdict.stdout)["checkpoints"]] == [False, True]
    assert "fell back from checkpoint 2" in desk.finish(job, falls_back=True).said
    desk.assert_continued(job)


@pytest.mark.parametrize("what", ["packs/*", "checkpoints/*"])
def test_when_no_checkpoint_restores_it_refuses_and_keeps_them(desk, what):
    job = stages(1)
    desk.start(job).wait_for("stage 0").evict()
    damaged = desk.stored(what)
    for path in damaged:
        flip(path)
    assert "damaged" in desk.start(job).expect(125).said
    for path in damaged:
        flip(path)
    desk.finish(job)
    desk.assert_continued(job)


def test_a_second_copy_is_refused_here_and_elsewhere(desk, elsewhere):
    job = stages(1)
    running = desk.start(job).wait_for("stage 0")
    for place in (desk, elsewhere):
        assert "already running on a" in place.start(job).expect(125).said
    assert "is running" in elsewhere.refused("rm", desk.name)
    desk.write("go")
    running.expect(0)
    desk.assert_continued(job)


@pytest.mark.parametrize("victim", ["criu", "worker"])
def test_a_kill_in_mid_write_leaves_the_job_and_its_last_checkpoint(desk, victim):
    job = desk.script(GROWING)
    running = desk.reach(desk.start(job, "--max-bandwidth", "4MB/s"), 0)
    desk.checkpoint()
    desk.reach(running, 1)
    criu = catch_writing(desk, lambda: ask_in_background(desk, "--stop"))
    asking = desk.started[-1]
    pid = criu if victim == "criu" else worker_of(desk, criu)
    desk.host.run(["kill", "-KILL", str(pid)])
    assert asking.wait(PATIENCE) == 125
    if victim == "criu":  # It may have left its code in the job.
        running.wait_to_say("from checkpoint 1")
    desk.reprise("verify", desk.name)
    desk.write("go")
    running.expect(0)
    desk.assert_continued(job)


@pytest.mark.slow
def test_killing_the_whole_node_in_mid_write_leaves_the_last_checkpoint(own_host, new_desk):
    desk = new_desk(own_host[0])
    job = desk.script(GROWING)
    running = desk.reach(desk.start(job, "--max-bandwidth", "4MB/s"), 0)
    desk.checkpoint()
    desk.reach(running, 1)
    criu = catch_writing(desk, running.process.terminate)
    desk.host.run(["kill", "-KILL", str(worker_of(desk, criu)), str(criu)])
    desk.host.agent.kill()
    running.kill()
    assert "from checkpoint 1" in desk.at(own_host[1]).finish(job).said
    desk.assert_continued(job)


def test_an_agent_is_killed_in_mid_checkpoint_and_nobody_notices(own_host, new_desk):
    desk = new_desk(own_host[0])
    job = desk.script(INCOMPRESSIBLE)
    running = desk.reach(desk.start(job, "--max-bandwidth", "6MB/s"), 0)
    desk.host.agent.restart()
    catch_writing(desk, running.process.terminate)
    desk.host.agent.kill()
    desk.host.agent.start()
    running.expect(85)
    desk.finish(job)
    desk.assert_continued(job)


def test_a_copy_that_was_taken_for_dead_ends_when_it_wakes(own_host, new_desk):
    desk, job = new_desk(own_host[0]), stages(1)
    running = desk.start(job).wait_for("stage 0")
    desk.checkpoint()
    desk.host.agent.process.send_signal(signal.SIGSTOP)
    successor = desk.at(own_host[1]).start(job).wait_to_say("continuing")
    desk.host.agent.process.send_signal(signal.SIGCONT)
    assert "another copy has taken over on b" in running.expect(125).said
    desk.write("go")
    successor.expect(0)
    desk.assert_continued(job)


def test_run_waits_for_the_sites_agent_and_never_starts_its_own(own_host, new_desk):
    desk = new_desk(own_host[0])
    desk.host.agent.stop()
    said = desk.refused("run", "touch", "ran", env={"REPRISE_AGENT_WAIT": "1s"})
    assert "cannot reach the agent" in said
    assert not (desk.folder / "ran").exists()
    running = desk.start(["touch", "ran"]).wait_to_say("Waiting")
    desk.host.agent.start()
    running.expect(0)


def test_a_slip_never_passes_for_no_stranded_jobs(desk):
    assert "no store" in desk.refused("ls", "--stranded-by", "580.95.05", "--store", "/nowhere")
    assert "whole version" in desk.refused("ls", "--stranded-by", "580")

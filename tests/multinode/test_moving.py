"""The parts of a job stop and continue as one."""

import pytest

from testbed import wait_until
from tests.desk import PATIENCE
from tests.multinode.group import Group

pytestmark = pytest.mark.multinode


def test_a_notice_on_any_node_stops_all_and_they_continue_in_another_order(group, hosts):
    a, b, c = hosts
    group.start([a, b]).advance().evict(1)
    assert group.desk.json("verify", group.desk.name)["ok"]
    group.start([c, a]).advance(continued=True).evict(0)
    group.start([b, c]).finish()
    assert group.desk.stored("packs/*") == []


def test_a_part_that_is_killed_ends_the_others_and_all_go_back_together(hosts, new_desk):
    group = Group(new_desk(hosts[0]), count=3).start(hosts).advance()
    first = group.desk.at(hosts[2]).checkpoint()
    second = group.advance().desk.checkpoint()
    assert second["sequence"] > first["sequence"]
    group.advance().parts[1].kill()
    for part in group.parts[::2]:
        assert "cannot go on without part 1, on b" in part.expect(125).said
    group.start(hosts[::-1]).finish()


@pytest.mark.slow
def test_damage_to_one_part_takes_all_back_to_an_older_checkpoint(group, hosts):
    group.start(hosts[:2]).advance().desk.checkpoint()
    group.advance().evict()
    group.desk.stored("packs/*-part-1")[-1].write_bytes(b"damage")
    assert group.desk.reprise("verify", group.desk.name, check=False).returncode == 1
    group.start(hosts[1:]).finish()
    assert all("fell back" in part.said for part in group.parts)


@pytest.mark.slow
def test_a_drill_rebuilds_each_part_on_one_node_while_the_job_goes_on(group, hosts):
    group.start(hosts[:2]).advance().desk.checkpoint()
    (job,) = group.advance().desk.json("drill", "--stored", group.desk.name)["jobs"]
    assert (job["verdict"], job["processes"]) == ("passed", 2)
    assert "Joining the parts" in job["untried"][0]
    group.advance().finish()


@pytest.mark.slow
def test_a_part_that_never_comes_is_named_and_the_checkpoint_is_kept(group, hosts):
    group.start(hosts[:2]).advance().evict()
    for index, missing in ((0, "part 1"), (1, "part 0")):
        alone = group.start_part(hosts[index], index, "--group-wait=1s")
        assert f"{missing} of" in alone.expect(125).said
    alone = group.desk.start(["true"], "--part=0/3")
    assert "another command" in alone.expect(125).said
    assert (
        "runs on 2 nodes"
        in Group(group.desk, 3)
        .start_part(hosts[0], 0, command=["/usr/bin/python3", "ring.py", "0", "2", "0"])
        .expect(125)
        .said
    )
    group.start(hosts[:2]).finish()


def test_an_obstacle_in_one_part_leaves_all_running_and_the_last_checkpoint_standing(group, hosts):
    obstacle = "until [ -e bad ]; do sleep 0.1; done; exec unshare -U sh -c 'touch in; sleep 600'"
    script = f"({obstacle}) & /usr/bin/python3 ring.py 1 2; kill $!"
    group.parts = [group.start_part(hosts[0], 0)]
    group.parts.append(group.start_part(hosts[1], 1, command=["sh", "-c", script]))
    kept = group.advance().desk.checkpoint()["sequence"]
    group.desk.write("bad")
    wait_until((group.desk.folder / "in").exists, PATIENCE, "the obstacle")
    said = group.desk.refused("checkpoint", group.desk.name, "--stop")
    assert "part 1, on b" in said
    assert "container" in said
    assert [one["sequence"] for one in group.desk.show()["checkpoints"]] == [kept]
    group.advance().finish()


@pytest.mark.parametrize("peer", ["lives", "is silent"])
def test_a_failure_is_the_jobs_own_only_if_the_other_parts_show_life(group, hosts, peer):
    fails = ["sh", "-c", "echo up; until [ -e $0 ]; do sleep 0.05; done; exit 3"]
    parts = [group.start_part(hosts[i], i, command=[*fails, f"fail-{i}"]) for i in range(2)]
    first, _ = (part.wait_for("up") for part in parts)
    if peer == "lives":
        group.desk.write("fail-0")
        first.expect(3)
        assert group.desk.show()["state"] == "finished"
        return
    hosts[1].agent.kill()
    try:
        group.desk.write("fail-0")
        assert "cannot go on without part 1, silent for 12s" in first.expect(125).said
    finally:
        hosts[1].agent.start()
    assert group.desk.show()["state"] == "interrupted"

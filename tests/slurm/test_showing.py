"""What `ls` and `show` say of a job that is in trouble."""

import pytest

from testbed import Site, wait_until
from tests.desk import PATIENCE, REPRISE, stages

pytestmark = [pytest.mark.slurm, pytest.mark.slow]


def test_a_moved_folder_and_the_restore_that_it_spoils(desk, elsewhere, new_desk):
    other = new_desk(elsewhere.host)
    desk.start(stages(3)).wait_for("stage 0").evict()
    assert "This node  fits\n" in other.reprise("show", desk.name).stdout
    (manifest,) = desk.stored("checkpoints/*.manifest")
    desk.folder.rename(f"{desk.folder}-moved")
    assert "the job's folder is missing here" in other.reprise("show", desk.name).stdout

    other.refused("run", "--name", desk.name, "--", *stages(3))
    shown = other.json("show", desk.name)
    assert (shown["node"], shown["slices"], shown["seconds_at_risk"]) == ("a", 1, 0)

    manifest.unlink()
    assert "This node  cannot be judged" in other.reprise("show", desk.name).stdout


def test_all_work_is_at_risk_on_a_node_that_died_before_a_checkpoint(new_desk):
    with Site(REPRISE, agent_config='heartbeat = "8s"') as site:
        desk, witness = (new_desk(site.add_host(name, own_cgroups=True)) for name in "ab")
        desk.start(stages(3)).wait_for("stage 0")
        wait_until(lambda: desk.show()["seconds_at_risk"] > 10, PATIENCE, "some work")
        desk.host.crash()
        witness.name = desk.name
        wait_until(lambda: witness.show()["state"] == "interrupted", PATIENCE, "its silence")
        assert witness.show()["seconds_at_risk"] > 3
        assert "all (" in witness.reprise("ls").stdout

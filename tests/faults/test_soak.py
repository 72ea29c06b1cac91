"""Short soaks. `make soak` is the long one."""

from itertools import islice

import pytest

from reprise_agent.files.copies import saved_files
from tests.faults.rig import Rig
from tests.faults.soak import grown, soak

pytestmark = [pytest.mark.faults, pytest.mark.slow, pytest.mark.xdist_group("campaign")]


def test_the_log_in_tmp_does_not_travel(kit):
    with Rig(kit) as rig:
        list(islice(soak(rig, 4), 3))
        rig.checkpoint()
        assert list(rig.host.path("/tmp").glob(".reprise-undo-*/*/0*"))
        with rig.history().open_checkpoint(rig.sequences()[0]) as reader:
            in_tmp = [
                file.path for file in saved_files(reader).files if file.path.startswith(b"/tmp/")
            ]
        assert in_tmp == [f"/tmp/{rig.name}.scratch".encode()]


def test_a_planted_leak_is_caught(kit):
    with Rig(kit, "leaked_descriptor") as rig:
        assert "agent's descriptors" in grown(list(soak(rig, 8)))

"""A job that its scheduler suspends at a chosen step of a restore."""

import contextlib
import time

import pytest

from reprise_agent.criu.invocation import STALL_SECONDS
from reprise_core.linux import processes
from reprise_core.linux.processes import Process
from testbed import wait_until
from tests.cgroups import freezer_mount
from tests.desk import PATIENCE
from tests.faults.faults import victims
from tests.faults.rig import Rig
from tests.faults.watcher import Watcher

pytestmark = [pytest.mark.faults, pytest.mark.slow]


@contextlib.contextmanager
def freezer(host, name):
    """Yields a new cgroup, whose processes are frozen until the end."""
    top = host.path(freezer_mount(host, "v2"))
    (group := top / name).mkdir()
    try:
        (group / "cgroup.freeze").write_text("1")
        yield group
    finally:
        for pid in (group / "cgroup.procs").read_text().split():
            (top / "cgroup.procs").write_text(pid)
        group.rmdir()


@pytest.mark.parametrize(
    "step", ["worker: pass the image pages #1", "worker: the stretch has begun #1"]
)
def test_a_suspension_in_mid_restore_is_not_taken_for_a_hang(kit, step):
    with Rig(kit) as rig:
        rig.new_job()
        rig.shim.evict()
        rig.await_rest()
        newest, host = rig.sequences()[0], rig.hosts[rig.host is rig.hosts[0]]

        def suspend(name, _):
            if name == step:
                keeper = Process.find(processes.ancestry(victims(rig)["CRIU"])[1])
                for pid in (rig.shim.process.pid, *keeper.tree()):
                    (group / "cgroup.procs").write_text(str(pid))

        with contextlib.closing(Watcher(host, suspend)) as watcher:
            with freezer(host, rig.site.state.name) as group:
                rig.move()
                wait_until(lambda: step in watcher.steps, PATIENCE, "the step")
                time.sleep(STALL_SECONDS + 10)  # Not a wait: the length of the suspension.
                assert "continuing" not in rig.shim.said
            said = rig.shim.wait_to_say("continuing").said
        assert watcher.errors == []
        assert f"from checkpoint {newest}," in said
        assert "worker: begin restore #2" not in watcher.steps
        rig.advance()

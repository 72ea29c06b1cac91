"""The last release is replaced by this source, as pip does it, under running jobs and agents."""

import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from reprise_proto.errors import RepriseError
from testbed import Cluster, Site
from tests import desk as desks
from tests.api.centre import begin, listed
from tests.desk import PRODUCT, stages
from tests.multinode.group import Group
from tests.release import last_release
from tests.slurm.batch import STAGES, own_partition, reprise_submit
from tests.slurm.batch import new_desk as new_slurm_desk

pytestmark = [pytest.mark.slow, pytest.mark.faults]

WHERE = """
import importlib.util, sysconfig
print(sysconfig.get_path("purelib"))
for name in "proto core agent shim advisor cluster drill cli".split():
    print(*importlib.util.find_spec(f"reprise_{name}").submodule_search_locations)
"""


class Installation:
    """A copy of Reprise in a virtual environment of its own, which borrows the libraries."""

    def __init__(self, folder):
        subprocess.run([PRODUCT / "bin/python", "-m", "venv", "--without-pip", folder], check=True)
        found = subprocess.check_output([PRODUCT / "bin/python", "-I", "-c", WHERE], text=True)
        libraries, *self._sources = map(Path, found.splitlines())
        (self.packages,) = folder.glob("lib/*/site-packages")
        for library in set(libraries.iterdir()) - {*self._sources, *libraries.glob("*.pth")}:
            (self.packages / library.name).symlink_to(library)
        self._installed = []
        self.reprise = folder / "bin/reprise"
        script = folder / "bin/_reprise"
        script.write_text(f"#!{folder}/bin/python\nfrom reprise_cli.main import main\nmain()\n")
        script.chmod(0o755)

    def install(self, release):
        """0 is the last release, and any other this source, in programs of another size."""
        released = [file.parent for file in last_release().glob("reprise_*/__init__.py")]
        self._installed = self._sources if release else released
        for source in self._installed:
            shutil.copytree(source, self.packages / source.name, dirs_exist_ok=True)
        agent = self.packages / "reprise_agent"
        native = agent / "linux/reprise-native"
        for program in (native, *agent.rglob("*.so")):
            program.write_bytes(program.read_bytes() + bytes([release]) * 5000 * release)
        shutil.copy(native, self.reprise)

    def remove(self):
        self.reprise.unlink()
        for source in self._installed:
            # A worker that is loading may be writing its bytecode there.
            shutil.rmtree(self.packages / source.name, ignore_errors=True)

    def upgrade(self, release):
        self.remove()
        self.install(release)


@pytest.fixture
def installed(monkeypatch):
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        Path(folder).chmod(0o755)
        installed = Installation(Path(folder))
        installed.install(0)
        monkeypatch.setattr(desks, "REPRISE", installed.reprise)
        yield installed


def test_jobs_are_saved_and_continued_at_every_stage_of_an_upgrade(installed, new_centre, new_desk):
    centre = new_centre(reprise=installed.reprise)
    started, restored = new_desk(centre.a), new_desk(centre.a, "bob")
    with centre.client() as node:
        begin(node, waiting := new_desk(centre.a))[0].evict()
        begin(node, restored)[0].evict()
        runs = [begin(node, started)[0], restored.start(stages(1)).wait_to_say("continuing")]
        jobs = [listed(node, desk) for desk in (started, restored)]

        installed.remove()
        for job in jobs:  # The loaded worker, and then a new one, find no files.
            with pytest.raises(RepriseError):
                node.checkpoint(job, stop=True)
        installed.install(2)
        for job in jobs:
            node.checkpoint(job)

        centre.a.agent.stop()
        for running in runs:
            running.process.terminate()
            running.wait_to_say("Waiting")
        centre.a.agent.start()
        for running in runs:
            running.expect(85)

    installed.upgrade(3)
    for desk in (started, restored, waiting):
        desk.finish(stages(1))
        desk.assert_continued(stages(1))


@pytest.mark.parametrize(
    ("running", "restarted"), [(False, 2), (True, 2), (True, 1)], ids=["stored", "running", "mixed"]
)
def test_a_job_on_several_nodes(installed, new_desk, running, restarted):
    """An agent that is not restarted has a worker of the release loaded, which meets a new one."""
    with Site(installed.reprise, agent_config='heartbeat = "20s"') as site:
        hosts = [site.add_host(name, own_network=True) for name in "ab"]
        group = Group(new_desk(hosts[0])).start(hosts).advance()
        if not running:
            group.evict()
        installed.upgrade(1)
        for host in hosts[:restarted]:
            host.agent.restart()
        if running:
            group.advance().evict()
        group.start(hosts[::-1]).finish()


def test_an_agent_of_its_own_serves_its_job_to_the_end(installed, no_site, new_desk):
    """Nobody restarts that one, and its loaded worker is the old release's."""
    desk = new_desk(no_site.hosts["a"])
    running = desk.start(stages(1)).wait_for("stage 0")
    desk.checkpoint()
    installed.upgrade(1)
    desk.checkpoint()
    running.evict()
    desk.finish(stages(1))
    desk.assert_continued(stages(1))


LOADED = """
import importlib, sys
import reprise_agent.service.site, reprise_agent.worker.__main__
assert "reprise_agent.store.bucket" not in sys.modules
print(flush=True)
importlib.import_module(input())
"""


def test_a_loaded_agent_or_worker_can_import_the_new_bucket_store(installed):
    """It is slow to load, so it is left until a job needs it, and then meets old modules."""
    argv = [installed.reprise.with_name("python"), "-I", "-c", LOADED]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as loaded:
        assert loaded.stdout.readline()
        installed.upgrade(1)
        loaded.communicate(b"reprise_agent.store.bucket\n")
    assert loaded.returncode == 0


SCRIPT = f"""\
echo began >>beginnings
where() {{ echo "$SLURMD_NODENAME $(srun hostname)" >>places; }}
where
{STAGES}
where
"""
SPANNING = f"""\
#SBATCH --nodes=2
echo began >>beginnings
srun --nodes=1 --nodelist=n2 {STAGES}
srun hostname | sort >places
"""


def submitted(cluster, script, nodes):
    desk = new_slurm_desk(cluster)
    partition = own_partition(cluster, desk, nodes)
    return reprise_submit(cluster, script, partition, "--time=10", desk=desk)


def partition_is(job, state):
    job.control("update", f"PartitionName={job.desk.name}", f"State={state}")


@pytest.mark.timeout(900)
def test_scripts_under_reprise_sbatch(installed):
    """Restored shells and servers are the release's, and the stand-ins that they start are not."""

    with Cluster(installed.reprise, own_networks=True) as cluster:
        kinds = ((SCRIPT, "n1"), (SPANNING, "n1,n2"))
        stored, running = ([submitted(cluster, *kind) for kind in kinds] for _ in range(2))
        for job in (*stored, *running):
            job.wait_for("stage 0")
        for job in stored:
            partition_is(job, "DOWN")
            job.run_out_of_time()
        for job in stored:
            job.restarted()
            job.until(lambda job=job: job["JobState"] == "PENDING", "it to leave its nodes")

        installed.upgrade(1)
        for host in cluster.hosts.values():
            host.agent.restart()
        for single, spanning in (stored, running):
            single.send_next_to("n2")
            spanning.send_next_to("n2,n3")
        for job in running:
            job.run_out_of_time()
        for job in stored:
            partition_is(job, "UP")

        for job in (*stored, *running):
            job.continued().finishes(restarts=1)
            assert job.read("beginnings") == "began\n"
        for single, spanning in (stored, running):
            assert single.read("places") == "n1 n1\nn2 n2\n"
            assert spanning.read("places") == "n1\nn2\n"

"""The last release is replaced by this source, as pip does it, under running jobs and agents."""

import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from reprise_proto.errors import RepriseError
from testbed import Site
from tests import desk as desks
from tests.api.centre import begin, listed
from tests.desk import PRODUCT, stages
from tests.multinode.group import Group
from tests.slurm.batch import TOOLS

pytestmark = [pytest.mark.slow, pytest.mark.faults]

RELEASE = TOOLS / "release-7014bd5"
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
        self.reprise = folder / "bin/reprise"
        script = folder / "bin/_reprise"
        script.write_text(f"#!{folder}/bin/python\nfrom reprise_cli.main import main\nmain()\n")
        script.chmod(0o755)

    def install(self, release):
        """0 is the last release, and any other this source, in programs of another size."""
        for source in self._sources:
            origin = source if release else RELEASE / source.name
            shutil.copytree(origin, self.packages / source.name)
        agent = self.packages / "reprise_agent"
        native = agent / "linux/reprise-native"
        for program in (native, *agent.rglob("*.so")):
            program.write_bytes(program.read_bytes() + bytes([release]) * 5000 * release)
        shutil.copy(native, self.reprise)

    def remove(self):
        self.reprise.unlink()
        for source in self._sources:
            shutil.rmtree(self.packages / source.name)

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


@pytest.mark.parametrize("running", [False, True], ids=["stored", "running"])
def test_a_job_on_several_nodes(installed, new_desk, running):
    with Site(installed.reprise, agent_config='heartbeat = "20s"') as site:
        hosts = [site.add_host(name, own_network=True) for name in "ab"]
        group = Group(new_desk(hosts[0])).start(hosts).advance()
        if not running:
            group.evict()
        installed.upgrade(1)
        for host in hosts:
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

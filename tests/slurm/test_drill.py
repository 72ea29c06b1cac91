"""`reprise drill --cluster slurm`, where n1 has an instruction set that n2 and n3 lack."""

import json
import re
import signal
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest

from testbed import Cluster, wait_until
from tests.desk import REPRISE
from tests.slurm.batch import PATIENCE, new_desk, submit

pytestmark = [pytest.mark.slurm, pytest.mark.xdist_group("slurm-drill")]
DRILL = ("drill", "--cluster=slurm")


@pytest.fixture(scope="module")
def cluster(release):
    nodes = {"n1": "Features=cpu_new,r1", "n2": "Features=cpu_old,r1", "n3": "Features=cpu_old,r2"}
    with Cluster(REPRISE, release=release, nodes=nodes, own_networks=True) as cluster:
        richer = cluster.state / "cpuinfo"
        text = Path("/proc/cpuinfo").read_text()
        richer.write_text(re.sub(r"(?m)^((?:flags|Features)\s*:.*)", r"\1 avx1024", text))
        cluster.hosts["n1"].run(["mount", "--bind", richer, "/proc/cpuinfo"])
        yield cluster


@pytest.fixture
def desk(cluster):
    """Afterwards, nothing of the drill may be left."""
    desk = new_desk(cluster)
    yield desk
    assert "reprise-drill" not in cluster.login.run(["squeue", "--format=%j"]).stdout
    assert desk.json("ls")["jobs"] == []
    assert not list(desk.folder.glob("reprise-drill*"))


def drilled(desk, *flags, status=0):
    result = desk.reprise(*DRILL, "--json", *flags, check=False, timeout=PATIENCE)
    assert result.returncode == status, result.stdout + result.stderr
    report = json.loads(result.stdout)
    return report, {cell["origin"] + cell["target"]: cell for cell in report["cells"]}


def test_the_matrix_says_which_kinds_restore_each_other_and_why_not(desk):
    report, cells = drilled(desk, "--node-kinds=cpu_*", "--junit=report.xml")
    assert [(kind["nodes"], kind["traits"][-1]) for kind in report["kinds"]] == [
        (["n1"], "cpu_new"),
        (["n2", "n3"], "cpu_old"),
    ]
    verdicts = {pair: cell["verdict"] for pair, cell in cells.items()}
    assert verdicts == {"AA": "passed", "AB": "misfit", "BA": "passed", "BB": "passed"}
    assert cells["AB"]["why"] == "cpu-features: this CPU lacks avx1024"
    assert {cells["BB"]["origin_node"], cells["BB"]["target_node"]} == {"n2", "n3"}
    assert cells["BA"]["restore"]["node"] == cells["BA"]["origin_node"] != "n1"
    suite = ElementTree.parse(desk.folder / "report.xml").find("testsuite")
    assert [suite.get(count) for count in ("tests", "skipped", "failures")] == ["4", "1", "0"]


@pytest.mark.slow
def test_nodes_that_only_look_alike_fail_their_kind(cluster, desk):
    """Slurm takes the lighter node first."""
    control = cluster.login.run
    control(["scontrol", "create", "PartitionName=mixed", "Nodes=n1,n2"])
    control(["scontrol", "update", "NodeName=n2", "Weight=9"])
    result = desk.reprise(*DRILL, "--partition=mixed", "--node-kinds=r?", check=False)
    assert result.returncode == 1
    assert "leaving out n3" in result.stderr
    assert re.search(r"from \\ to +A\nA +failed\n", result.stdout)
    assert "n1 and n2 look alike to the scheduler, but cpu-features" in result.stdout


@pytest.mark.slow
def test_it_gives_up_on_a_drained_node_and_on_a_busy_one(cluster, desk):
    cluster.login.run(["scontrol", "update", "NodeName=n1", "State=DRAIN", "Reason=test"])
    taker = submit(cluster, "sleep infinity", "--nodelist=n3", "--exclusive")
    try:
        cluster.wait_for_state(taker.id, "RUNNING")
        report, cells = drilled(desk, "--nodes=n[1-3]", "--queue-wait=15s", status=1)
    finally:
        taker.cancel()
        cluster.login.run(["scontrol", "update", "NodeName=n1", "State=RESUME"])
    assert report["verdict"] == "inconclusive"
    assert [pair for pair, cell in cells.items() if cell["verdict"] != "inconclusive"] == ["n2n2"]
    assert all("n1 is drained" in cell["why"] for pair, cell in cells.items() if "n1" in pair)
    assert "n3 had no room to start in 15" in cells["n3n2"]["why"]
    assert "n3 had no room to continue in 15" in cells["n2n3"]["why"]


@pytest.mark.slow
def test_a_store_that_the_nodes_do_not_share_fails(cluster, desk):
    report, cells = drilled(desk, "--nodes=n2,n3", "--store=/tmp/store", status=1)
    assert report["verdict"] == "failed"
    verdicts = [cell["verdict"] for cell in cells.values()]
    assert verdicts == ["passed", "failed", "failed", "passed"], json.dumps(cells)
    assert "store" in cells["n2n3"]["why"]


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_it_cleans_up_when_it_is_interrupted(cluster, desk, number):
    argv = ["env", "--default-signal", REPRISE, *DRILL, "--nodes=n2", "--junit=report.xml"]
    drill = cluster.login.popen(argv, user="alice", cwd=desk.folder, stderr=subprocess.PIPE)
    awaited = "*/reprise-drill*/" + ("key" if number == signal.SIGINT else "checkpoints/*")
    wait_until(lambda: list(cluster.store.glob(awaited)), PATIENCE, "the drill's job")
    drill.send_signal(number)
    assert "cleaning up" in drill.stderr.readline() + drill.stderr.readline()
    drill.send_signal(number)
    assert "interrupted" in drill.communicate(timeout=PATIENCE)[1]
    assert drill.returncode == 128 + number
    assert ElementTree.parse(desk.folder / "report.xml").getroot().get("errors") == "1"


@pytest.mark.slow
def test_what_slurm_does_not_have_is_refused(desk):
    assert "no partition 'gpu'" in desk.refused(*DRILL, "--partition=gpu")
    assert "'n9'" in desk.refused(*DRILL, "--nodes=n9")

"""GPU jobs under the real `reprise run`, as an ordinary user."""

import json
import shlex
import subprocess
from pathlib import Path

import psutil
import pytest

from reprise_core.linux import processes
from testbed import Cluster, Site, wait_until
from tests.desk import APPTAINER, PATIENCE, PRODUCT, PYTHON, REPRISE, WORKLOADS
from tests.gpu.bench import Progress
from tests.gpu.standin import with_gpus
from tests.gpu.standin.node import DRIVER, MODEL
from tests.images import ENV, build_images
from tests.monitoring.scraping import Scrape

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("gpu-site")]

STATUS = """
import sys
from reprise_proto.client import Client
from reprise_proto.v1.agent_pb2 import JobName, StatusRequest

with Client("/run/reprise") as client:
    devices = {"CUDA_VISIBLE_DEVICES": sys.argv[2]}
    request = StatusRequest(job=JobName(name=sys.argv[1]), devices=devices)
    status = client.call(client.stub.Status, request)
print(status.fits, *(misfit.rule for misfit in status.misfits))
"""


@pytest.fixture(scope="module")
def gpu_site(standin):
    with Site(REPRISE, agent_env=standin.env) as site:
        hosts = [site.add_host("a"), site.add_host("b")]
        with with_gpus(hosts) as nodes:
            yield hosts, nodes


@pytest.fixture
def nodes(gpu_site):
    yield gpu_site[1]
    for node in gpu_site[1]:
        node.mend()
        node.configure()


@pytest.fixture
def desks(gpu_site, new_desk, standin):
    """One user's folder, at the two hosts."""
    desk = new_desk(gpu_site[0][0])
    desk.env.update(standin.env)
    return desk, desk.at(gpu_site[0][1])


class Training(Progress):
    def __init__(self, desk, standin, *options):
        super().__init__(desk.folder / "progress")
        self.command = [PYTHON, str(standin.job), str(self.folder), *options]
        self._desk, self._standin, self._options = desk, standin, options

    def run(self, desk, step, visible="0"):
        self.allow(step)
        return desk.start(self.command, env={"CUDA_VISIBLE_DEVICES": visible})

    def reach(self, running, step):
        self.allow(step)
        return running.wait_for(f"step {step}:")

    def assert_continued(self, new_desk, output):
        other = new_desk(self._desk.host)
        alone = Training(other, self._standin, *self._options)
        alone.allow(6)
        assert output == other.run(alone.command, env=self._standin.env).stdout
        assert self.log().count("start") == 1


@pytest.mark.slow
def test_workers_and_a_monitor_move_between_nodes(desks, nodes, standin, new_desk):
    job = Training(desks[0], standin, "--ranks=2", "--workers=2", "--monitor")
    for step, (place, index) in enumerate([(0, 0), (1, 1), (0, 1)], start=1):
        running = job.reach(job.run(desks[place], step, str(index)), step)
        assert job.gpus() == job.gpus("rank1") == [nodes[place].uuids[index]]
        if step > 1:
            running.wait_to_say("continuing")
            assert "can take a GPU that is not this job's" in running.said
        assert "gpu-checkpoint" in desks[place].checkpoint()["phases"]
        running.evict()
    job.run(desks[1], 6).expect(0)
    job.assert_continued(new_desk, desks[0].read("out"))
    counted = Scrape.of(desks[0].host)  # The first host has the port, and made the second restore.
    assert counted("saved_gpu_seconds_total") == counted("saved_seconds_total") > 0


@pytest.mark.slow
def test_a_job_in_apptainer_moves_between_gpus(desks, nodes, standin, new_desk):
    job, image = (
        Training(desks[0], standin, "--workers=1"),
        build_images(desks[0].host) / "image.sif",
    )
    plain, library = job.command, f"LD_LIBRARY_PATH={standin.folder}"
    job.command = [APPTAINER, "-q", "exec", "--nv", "--env", library, image, *plain]
    desks[0].env.update(ENV)
    for step, (place, index) in enumerate([(0, 0), (1, 1)], start=1):
        running = job.reach(job.run(desks[place], step, str(index)), step)
        assert job.gpus() == [nodes[place].uuids[index]]
        assert "Found nothing" in desks[place].reprise("doctor", desks[0].name).stdout
        assert "gpu-checkpoint" in desks[place].checkpoint()["phases"]
        running.evict()
    job.run(desks[0], 6).expect(0)
    job.assert_continued(new_desk, desks[0].read("out"))


@pytest.mark.slow
def test_a_drill_of_a_stored_checkpoint_takes_no_gpu_and_says_so(desks, nodes, standin, new_desk):
    desk, job = desks[0], Training(desks[0], standin, "--workers=1", "--monitor")
    running = job.reach(job.run(desk, 1), 1)
    desk.checkpoint()
    calls = nodes[0].calls()
    (drilled,) = desk.json("drill", "--stored", desk.name)["jobs"]
    assert drilled["why"].endswith("and was not run.")
    assert "CUDA's restore" in drilled["untried"][0]
    assert nodes[0].calls() == calls
    job.allow(6)
    running.expect(0)
    job.assert_continued(new_desk, desk.read("out"))


@pytest.mark.parametrize("user", [pytest.param("root", marks=pytest.mark.slow), "alice"])
def test_an_embedded_agent_with_the_program(standin, new_desk, user):
    with Site() as site, with_gpus([host := site.add_host("a")]) as (node,):
        desk = new_desk(host, user)
        desk.env.update(standin.env, REPRISE_CUDA_CHECKPOINT=str(standin.program))
        job = Training(desk, standin, "--workers=1", "--monitor")
        for step in (1, 2):
            job.reach(job.run(desk, step, str(step % 2)), step).evict()
            assert job.gpus() == [node.uuids[step % 2]]
        running = job.reach(job.run(desk, 3), 3)
        examined = desk.reprise("doctor", desk.name, check=False)
        assert examined.returncode == 0, examined.stdout
        running.evict()
        job.run(desk, 6).expect(0)
        job.assert_continued(new_desk, desk.read("out"))


@pytest.mark.parametrize("more", [[], ["--thread=peeking"]], ids=["patient", "peeking"])
def test_gpu_memory_is_read_late_unless_the_driver_looks_early(desks, standin, new_desk, more):
    job = Training(desks[0], standin, "--ranks=2", "--megabytes=16", "--full", *more)
    job.reach(job.run(desks[0], 1), 1).evict()
    assert "fell back" not in job.run(desks[1], 6).expect(0).said
    job.assert_continued(new_desk, desks[0].read("out"))


def test_custom_storage(standin, new_desk):
    site = Site(REPRISE, agent_env=standin.env, agent_config="gpu-custom-storage = true")
    with site, with_gpus([host := site.add_host("a")]) as (node,):
        node.configure(driver="615.71.09")
        (desk := new_desk(host)).env.update(standin.env)
        job = Training(desk, standin, "--ranks=2", "--gpus=2", "--megabytes=10", "--full")
        running = job.reach(job.run(desk, 1, "0,1"), 1)
        desk.checkpoint()
        job.reach(running, 2).evict()
        job.run(desk, 6, "1,0").expect(0)
        assert [call.name for call in node.calls()].count("complete") == 8
        job.assert_continued(new_desk, desk.read("out"))


@pytest.mark.parametrize("fault", [("lock", "needs", 3_600_000), ("checkpoint", "error", 801)])
def test_one_process_of_four_fails_and_the_job_runs_on(desks, nodes, standin, new_desk, fault):
    job = Training(desks[0], standin, "--ranks=4")
    running = job.reach(job.run(desks[0], 1), 1)
    nodes[0].fault(*fault, process="rank2")
    assert f"could not {fault[0]} rank2" in desks[0].refused("checkpoint", desks[0].name, "--stop")
    job.reach(running, 6).expect(0)
    job.assert_continued(new_desk, desks[0].read("out"))


def test_a_wrecked_job_continues_from_its_last_checkpoint(desks, nodes, standin, new_desk):
    job = Training(desks[0], standin, "--ranks=2")
    running = job.reach(job.run(desks[0], 1), 1)
    desks[0].checkpoint()
    nodes[0].fault("checkpoint", "wreck", 304, process="rank1", once=True)
    desks[0].refused("checkpoint", desks[0].name)
    running.wait_to_say("could not give the GPU back to rank1").wait_to_say("continuing")
    job.reach(running, 6).expect(0)
    job.assert_continued(new_desk, desks[0].read("out"))


def test_a_job_wrecked_by_its_first_checkpoint_continues_from_it(desks, nodes, standin, new_desk):
    job = Training(desks[0], standin)
    running = job.reach(job.run(desks[0], 1), 1)
    nodes[0].fault("restore", "wreck", 2, once=True)
    desks[0].reprise("checkpoint", desks[0].name, check=False)
    running.wait_to_say("could not give the GPU back").wait_to_say("from checkpoint 1,")
    assert "CUDA_VISIBLE_DEVICES" not in running.said
    job.reach(running, 6).expect(0)
    job.assert_continued(new_desk, desks[0].read("out"))


def test_a_worker_killed_with_the_job_off_its_gpu(desks, nodes, standin, new_desk):
    job = Training(desks[0], standin, "--ranks=2")
    running = job.reach(job.run(desks[0], 1), 1)
    earlier = len(nodes[0].calls())
    nodes[0].fault("checkpoint", "hang", process="rank1")
    asking = desks[0].host.popen([REPRISE, "checkpoint", desks[0].name], user="alice")
    halfway = {("checkpoint", "rank0", 0), ("checkpoint", "rank1", -1)}
    wait_until(lambda: halfway <= {*nodes[0].calls()[earlier:]}, PATIENCE, "the copy to hang")
    workers = psutil.Process(desks[0].host.agent.process.pid).children()
    (busy,) = (each for each in workers if each.children() and "-m" in each.cmdline())
    busy.kill()
    assert asking.wait(PATIENCE) == 125
    nodes[0].mend()
    job.reach(running, 6).expect(0)
    job.assert_continued(new_desk, desks[0].read("out"))


def test_a_failed_restore_is_tried_again_from_the_image(desks, nodes, standin, new_desk):
    job = Training(desks[0], standin)
    job.reach(job.run(desks[0], 1), 1).evict()
    nodes[1].fault("restore", "wreck", 2)
    assert "OUT_OF_MEMORY" in job.run(desks[1], 6).expect(125).said
    nodes[1].fault("restore", "wreck", 2, once=True)
    job.run(desks[1], 6).expect(0)
    job.assert_continued(new_desk, desks[0].read("out"))


@pytest.mark.slow
def test_the_name_of_its_socket_may_be_taken(desks, nodes, standin, new_desk):
    job = Training(desks[0], standin)
    running = job.reach(job.run(desks[0], 1), 1)
    (rank,) = (p for p in psutil.Process(running.process.pid).children(True) if p.name() == "rank0")
    own = {link[8:-1] for link in processes.descriptors(rank.pid).values()}
    rows = map(str.split, Path(f"/proc/{rank.pid}/net/unix").read_text().splitlines())
    (name,) = (row[-1] for row in rows if row[6] in own and "uvmfd" in row[-1])
    running.evict()
    squat = "import socket, sys; s = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET); "
    squat += f"s.bind({name.replace('@', chr(0))!r}); print(flush=True); sys.stdin.read()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with desks[0].host.popen([PYTHON, "-c", squat], **pipes) as squatter:
        assert squatter.stdout.readline()
        for step in (2, 3):
            job.reach(job.run(desks[0], step), step).evict()
    job.run(desks[0], 6).expect(0)
    job.assert_continued(new_desk, desks[0].read("out"))


@pytest.mark.slow
def test_the_freeze_for_the_copy_ends_no_sleep(desks, nodes, standin):
    job = Training(desks[0], standin, "--thread=sleep")
    running = job.reach(job.run(desks[0], 1), 1)
    for _ in range(2):
        desks[0].checkpoint()
    running.evict()
    job.reach(job.run(desks[1], 2), 2).evict()
    job.run(desks[0], 6).expect(0)
    assert job.log("sleep") == []


@pytest.mark.slow
def test_the_jobs_clock_does_not_count_the_dump(desks, nodes, standin):
    job = Training(desks[0], standin, "--thread=clock", "--ballast=400")
    env = {"CUDA_VISIBLE_DEVICES": "0"}
    running = job.reach(desks[0].start(job.command, "--max-bandwidth=20M", env=env), 1)
    dump = desks[0].checkpoint("--stop")["phases"]["dump"]
    running.expect(85)
    job.run(desks[0], 6).expect(0)
    assert dump > 10
    assert all(0 < float(step) < dump for step in job.log("clock"))


def test_a_node_that_does_not_fit_keeps_the_checkpoint(desks, nodes, standin, new_desk):
    job = Training(desks[0], standin)
    job.reach(job.run(desks[0], 1), 1).evict()
    nodes[1].configure(driver="590.44.01", models=["NVIDIA L4"] * 2)
    refusal = job.run(desks[1], 6).expect(125).said
    shown = desks[1].reprise("show", desks[1].name).stdout
    assert "does not fit" in shown
    for rule in ("gpu-driver", "gpu-model"):
        assert rule in refusal
        assert rule in shown
    job.run(desks[0], 6).expect(0)
    job.assert_continued(new_desk, desks[0].read("out"))


def test_show_and_status_judge_the_allocation_that_they_are_given(desks, nodes, standin):
    job = Training(desks[0], standin)
    job.reach(job.run(desks[0], 1), 1).evict()
    nodes[1].configure(models=["NVIDIA L4", MODEL])
    for visible, rules in {"1": [], "0": ["gpu-model"], "NoDevFiles": ["gpu-count"]}.items():
        shown = desks[1].json("show", desks[1].name, env={"CUDA_VISIBLE_DEVICES": visible})
        assert (shown["fits"], [each["rule"] for each in shown["misfits"]]) == (not rules, rules)
        answer = desks[1].run([PRODUCT / "bin/python", "-c", STATUS, desks[1].name, visible])
        assert answer.stdout.split() == [str(not rules), *rules]


@pytest.mark.slow
def test_listing_what_a_driver_upgrade_would_strand(desks, nodes, standin, new_desk):
    alice, host = desks[0], desks[0].host
    bob, root = new_desk(host, "bob"), new_desk(host, "root")
    without_cuda, finished = new_desk(host), new_desk(host)
    for desk, options in ((alice, []), (bob, []), (without_cuda, ["--late"])):
        desk.env.update(standin.env)
        job = Training(desk, standin, *options)
        job.reach(job.run(desk, 1), 1).evict()
    finished.env.update(standin.env)
    job = Training(finished, standin)
    running = job.reach(job.run(finished, 1), 1)
    finished.checkpoint()
    job.reach(running, 6).expect(0)

    def stranded(desk, driver):
        ours = {each.name for each in (alice, bob, without_cuda, finished)}
        return {job["name"] for job in desk.json("ls", "--stranded-by", driver)["jobs"]} & ours

    assert stranded(alice, "590.44.01") == {alice.name}
    assert stranded(root, "590.44.01") == {alice.name, bob.name}
    assert stranded(root, DRIVER) == set()
    line = f"{bob.name} (uid {bob.folder.stat().st_uid}): it was made with driver {DRIVER}, not 590"
    assert line in root.reprise("ls", "--stranded-by", "590.44.01").stdout
    assert "newest" in alice.refused("ls", "--stranded-by", "newest")


@pytest.mark.slow
def test_a_real_data_loader_moves_with_its_gpu(desks, nodes, new_desk, pytestconfig):
    source = (pytestconfig.rootpath / "benchmarks/gpu_check/job.py").read_text()
    command = [WORKLOADS / "bin/python", "job.py", "4", "--workers=2", "--monitor"]
    alone = new_desk(desks[0].host)
    alone.write("allowed", "4")
    for desk in (desks[0], alone):
        desk.write("job.py", source)
    for step, desk in enumerate(desks, start=1):
        desk.write("allowed", str(step))
        running = desk.start(command, env={"CUDA_VISIBLE_DEVICES": str(step % 2)})
        running.wait_for(f"step {step}:")
        assert "gpu-checkpoint" in desk.checkpoint("--stop")["phases"]
        running.expect(85)
    desks[0].write("allowed", "4")
    desks[0].start(command).expect(0)
    assert desks[0].read("out") == alone.run(command, env=desks[0].env).stdout
    assert desks[0].read("starts").split() == ["cpu"]


@pytest.mark.slow
def test_a_job_that_has_yet_to_touch_its_gpu_never_takes_another(desks, nodes, standin, new_desk):
    job = Training(desks[0], standin, "--late")
    job.reach(job.run(desks[0], 1, "0"), 1).evict()
    assert "gpu-numbering" in job.run(desks[1], 6, "1").expect(125).said
    job.run(desks[1], 6, "0").expect(0)
    assert job.gpus() == nodes[1].uuids[:1]
    job.assert_continued(new_desk, desks[0].read("out"))


def test_live_nccl_is_reported_unasked(desks, nodes, standin):
    job = Training(desks[0], standin, "--nccl=memory")
    running = job.run(desks[0], 1).wait_to_say("live NCCL communicator")
    job.reach(running, 6).expect(0)


@pytest.mark.slurm
@pytest.mark.slow
def test_slurm_requeues_it_onto_another_gpu(standin, new_desk):
    with Cluster(REPRISE, agent_env=standin.env) as cluster, with_gpus(cluster.nodes) as nodes:
        desk = new_desk(cluster.nodes[0])
        job = Training(desk, standin, "--workers=2", "--monitor")
        neighbour = cluster.sbatch("sleep infinity", "--gres=gpu:1", "--nodelist=n2", user="bob")
        cluster.wait_for_state(neighbour, "RUNNING")

        job.allow(2)
        script = f"reprise run -- {shlex.join(job.command)}"
        options = ("--gres=gpu:1", "--exclude=n2", "--output=out", "--error=err", "--time=10")
        job_id = cluster.sbatch(script, *options, cwd=desk.folder, env=standin.env)
        wait_until(lambda: len(job.log()) == 3, PATIENCE, "two steps")
        assert job.gpus() == nodes[0].uuids[:1]

        cluster.login.run(["scontrol", "update", "NodeName=n1", "State=DRAIN", "Reason=test"])
        cluster.login.run(["scontrol", "update", f"JobId={job_id}", "TimeLimit=1"])
        wait_until(lambda: cluster.job(job_id)["Restarts"] == "1", PATIENCE, "the requeue")
        cluster.wait_for_state(job_id, "PENDING")
        cluster.login.run(["scontrol", "update", f"JobId={job_id}", "ExcNodeList=n1"])
        job.allow(6)
        cluster.wait_for_state(job_id, "COMPLETED", timeout=PATIENCE)
        assert job.gpus() == nodes[1].uuids[1:]
        job.assert_continued(new_desk, desk.read("out"))


@pytest.mark.slow
@pytest.mark.slurm
def test_a_clusters_drill_with_gpus_finds_that_two_models_do_not_mix(standin, new_desk):
    with Cluster(REPRISE, agent_env=standin.env) as cluster, with_gpus(cluster.nodes) as nodes:
        nodes[1].configure(models=["Another GPU"] * 2)
        words = ("drill", "--cluster=slurm", "--with-gpu", "--nodes=n1,n2", "--json")
        result = new_desk(cluster.login).reprise(*words, env=standin.env, check=False, timeout=280)
        cells = json.loads(result.stdout)["cells"]
        verdicts = [cell["verdict"] for cell in cells]
        assert verdicts == ["passed", "misfit", "misfit", "passed"], result.stdout
        assert "Another GPU" in cells[1]["why"]
        assert all("restore" in [call.name for call in node.calls()] for node in nodes)

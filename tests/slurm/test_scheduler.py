"""The Slurm class, called inside real jobs. Each job connects back and does as the test says."""

import json
import socket
import tempfile
from collections import namedtuple
from pathlib import Path

import pytest

from reprise_proto.errors import RepriseError
from reprise_shim.slurm.scheduler import Slurm
from testbed import Cluster, wait_until

pytestmark = pytest.mark.slurm

Allocation = namedtuple("Allocation", ["label", "identity", "attempt"])

PROBE = """
import dataclasses, json, os, signal, socket, sys
from reprise_proto.errors import RepriseError
from reprise_shim.slurm.scheduler import Slurm

signal.signal(signal.SIGTERM, lambda *_: None)
slurm = Slurm(os.environ)
connection = socket.socket(socket.AF_UNIX)
connection.connect(sys.argv[1])
for line in connection.makefile():
    method, *arguments = json.loads(line)
    try:
        answer = {"value": getattr(slurm, method)(*arguments)}
    except RepriseError as error:
        answer = {"error": str(error)}
    connection.sendall(json.dumps(answer, default=dataclasses.asdict).encode() + b"\\n")
"""


class Shim:
    """One process's Slurm object. The process exits when this is closed."""

    def __init__(self, connection):
        connection.settimeout(60)
        self.stream = connection.makefile("rw")
        connection.close()

    def send(self, *call):
        print(json.dumps(call), file=self.stream, flush=True)

    def receive(self):
        answer = json.loads(self.stream.readline())
        if "error" in answer:
            raise RepriseError(answer["error"])
        return answer["value"]

    def __call__(self, *call):
        self.send(*call)
        return self.receive()

    def allocation(self):
        return Allocation(*map(self("allocation").get, Allocation._fields))

    def close(self):
        self.stream.close()


class Job:
    def __init__(self, cluster, python):
        self.cluster = cluster
        self.python = python
        self.folder = Path(tempfile.mkdtemp(dir=cluster.state))
        self.folder.chmod(0o755)
        (self.folder / "probe.py").write_text(PROBE)
        (self.folder / "probe.py").chmod(0o644)
        self.listener = socket.socket(socket.AF_UNIX)
        self.listener.bind(str(self.folder / "socket"))
        self.listener.listen()
        self.listener.settimeout(60)
        (self.folder / "socket").chmod(0o666)
        self.probe = [str(python), str(self.folder / "probe.py"), str(self.folder / "socket")]
        self.id = None
        self.shims = []

    def shim(self):
        """Wait for the job's next process to start."""
        self.shims.append(Shim(self.listener.accept()[0]))
        return self.shims[-1]

    def __getitem__(self, field):
        return self.cluster.job(self.id)[field]

    def comment(self):
        return self.cluster.login.run(["squeue", "-h", "-j", self.id, "-o", "%k"]).stdout

    def update(self, setting):
        self.cluster.login.run(["scontrol", "update", f"JobId={self.id}", setting])

    def before_requeue(self, statement):
        """Run a Python statement in the `scontrol requeue` process, just before it acts."""
        wrapper = self.folder / "scontrol"
        wrapper.write_text(
            f"#!{self.python}\nimport os, shutil, sys\n"
            f"if sys.argv[1] == 'requeue': {statement}\n"
            "os.execv(shutil.which('scontrol', path=os.defpath), sys.argv)\n"
        )
        wrapper.chmod(0o755)

    def close(self):
        self.listener.close()
        for shim in self.shims:
            shim.close()


@pytest.fixture
def prepare(bare_cluster, product_python):
    jobs = []

    def prepare(cluster=bare_cluster):
        jobs.append(Job(cluster, product_python))
        return jobs[-1]

    yield prepare
    for job in jobs:
        job.close()


@pytest.fixture
def submit(prepare, bare_cluster):
    def submit(*options, script="exec {probe}", cluster=bare_cluster, env=None):
        job = prepare(cluster)
        text = f"PATH={job.folder}:$PATH\n" + script.format(probe=" ".join(job.probe))
        job.id = cluster.sbatch(text, *options, env=env)
        return job

    return submit


def test_there_is_no_allocation_outside_slurm():
    assert Slurm({}).allocation() is None


def test_missing_commands_are_named():
    with pytest.raises(RepriseError, match=r"(?s)squeue.*PATH"):
        Slurm({"SLURM_JOB_ID": "1", "PATH": "/nonexistent"}).allocation()


def test_an_unknown_job_is_an_error(prepare, bare_cluster):
    job = prepare()
    bare_cluster.login.popen(job.probe, user="alice", env={"SLURM_JOB_ID": "999999"})
    with pytest.raises(RepriseError, match="999999"):
        job.shim().allocation()


def test_identity_survives_every_kind_of_requeue(submit):
    with Cluster() as cluster:
        comment = "mine |\n JobState=CANCELLED é"
        own = submit("-w", "n1", f"--comment={comment}", cluster=cluster)
        edited = submit("-w", "n1", cluster=cluster)
        forced = submit("-w", "n1", cluster=cluster)
        crashed = submit("-w", "n2", cluster=cluster)
        jobs = [own, edited, forced, crashed]
        shims = {job: job.shim() for job in jobs}
        before = {job: shims[job].allocation() for job in jobs}
        assert len({each.identity for each in before.values()}) == len(jobs)
        assert (before[own].label, before[own].attempt) == (f"slurm-{own.id}", 0)
        submitted = own["SubmitTime"]
        wait_until(lambda: own["RunTime"] > "00:00:00", what="a later submit time to be possible")

        own.before_requeue("os.kill(os.getpid(), 15)")
        assert shims[own]("requeue", "train")
        assert not shims[own]("requeued", "train")
        assert not shims[own]("cancelled")
        edited.update("Comment=replaced")
        shims[edited]("seconds_left")
        cluster.login.run(["scontrol", "requeue", f"{edited.id},{forced.id}"])
        assert not shims[forced]("cancelled")
        assert shims[forced]("seconds_left") == 0
        assert shims[forced]("requeue", "train")
        cluster.login.run(["scontrol", "update", "NodeName=n2", "State=DOWN", "Reason=test"])
        for shim in shims.values():
            shim.close()
        # Refused if the node has already registered again, and so is back by itself.
        cluster.login.run(["scontrol", "update", "NodeName=n2", "State=RESUME"], check=False)

        for job in jobs:
            shim = job.shim()
            assert shim.allocation() == Allocation(before[job].label, before[job].identity, 1)
            assert shim("requeued", "train") == (job in (own, forced))
            assert not shim("requeued", "other")
        assert own["SubmitTime"] != submitted
        assert own.comment().startswith(f"{comment} [reprise ")
        assert edited.comment().startswith("replaced [reprise ")


def test_replicas_are_told_apart_across_a_requeue(submit, bare_cluster):
    array = submit("--array=3,7")
    ranks = submit("-N2", "-n4", script="trap '' TERM; srun {probe}")
    siblings = submit(script="trap '' TERM; for _ in 1 2 3 4; do {probe} & done; wait")

    def by_allocation(job, count):
        shims = [job.shim() for _ in range(count)]
        return {shim.allocation(): shim for shim in shims}

    tasks = {each.label: shim for each, shim in by_allocation(array, 2).items()}
    assert set(tasks) == {f"slurm-{array.id}_3", f"slurm-{array.id}_7"}
    last = tasks[f"slurm-{array.id}_7"]  # its plain job id is the whole array's
    last_identity = last.allocation().identity
    assert last_identity != tasks[f"slurm-{array.id}_3"].allocation().identity
    assert last("requeue", "train")
    assert bare_cluster.job(f"{array.id}_3")["JobState"] == "RUNNING"
    last.close()

    first = by_allocation(ranks, 4)
    assert {each.label for each in first} == {f"slurm-{ranks.id}.{rank}" for rank in range(4)}
    assert len({each.identity for each in first}) == 4
    for shim in first.values():
        assert shim("requeue", "train")
    for shim in first.values():
        shim.close()

    together = {name: siblings.shim() for name in "abcd"}
    for name, shim in together.items():
        shim.send("requeue", name)
    assert all(shim.receive() for shim in together.values())
    for shim in together.values():
        shim.close()

    assert array.shim().allocation() == Allocation(f"slurm-{array.id}_7", last_identity, 1)
    assert set(by_allocation(ranks, 4)) == {Allocation(a.label, a.identity, 1) for a in first}
    shim = siblings.shim()
    assert shim.allocation().attempt == 1
    assert all(shim("requeued", name) for name in together)


def test_markers_of_other_jobs_do_not_count(submit, bare_cluster):
    original = submit()
    assert original.shim()("requeue", "train")
    copied = submit(f"--comment={original.comment().strip()}")
    namesake = submit("--hold")
    entry = original.comment().split()[-1]
    namesake.update(f"Comment=[reprise {namesake.id} 1000 {entry}")
    bare_cluster.login.run(["scontrol", "release", namesake.id])
    bare_cluster.login.run(["scancel", original.id])
    for job in (copied, namesake):
        assert not job.shim().allocation().identity.endswith("/1000")
        assert job.comment().startswith(f"[reprise {job.id} ")
        assert "@" not in job.comment()


def test_the_users_environment_does_not_mislead(submit):
    env = {
        "SQUEUE_FORMAT": "%j",
        "SQUEUE_STATES": "PENDING",
        "SQUEUE_USERS": "bob",
        "SQUEUE_PARTITION": "high",
        "SLURM_TIME_FORMAT": "relative",
        "TZ": "XYZ-13:45",
        "SLURM_ARRAY_JOB_ID": "999",
        "SLURM_ARRAY_TASK_ID": "1",
        "SLURM_RESTART_COUNT": "4",
    }
    job = submit("--time=10", "--job-name=a|b\nEndTime=0 ", "--comment=\n\n|\r", env=env)
    shim = job.shim()
    assert (shim.allocation().label, shim.allocation().attempt) == (f"slurm-{job.id}", 0)
    assert 540 < shim("seconds_left") <= 600
    assert not shim("cancelled")


def test_seconds_left_follows_the_limit(submit):
    job = submit()
    shim = job.shim()
    assert shim("seconds_left") is None
    job.update("TimeLimit=5")
    assert 240 < shim("seconds_left") <= 300
    job.update("TimeLimit=UNLIMITED")
    assert shim("seconds_left") is None


def test_preemption_brings_the_end_forward(submit):
    with Cluster() as cluster:
        jobs = [submit("-w", "n1", cluster=cluster) for _ in range(2)]
        kept, dropped = (job.shim() for job in jobs)
        jobs[0].update("TimeLimit=UNLIMITED")  # for which squeue hides the end of the grace time
        cluster.sbatch("true", "-p", "high", "-w", "n1", "-c", "32")
        for shim in (kept, dropped):
            assert wait_until(lambda shim=shim: shim("seconds_left"), what="the grace time") <= 20
            assert not shim("cancelled")
        assert kept("requeue", "train")
        cluster.login.run(["scancel", jobs[1].id], user="alice")
        assert dropped("cancelled")
        assert not dropped("requeue", "train")


def test_a_cancelled_job_is_never_revived(submit, bare_cluster):
    early, racing = submit(), submit()
    shims = [early.shim(), racing.shim()]
    bare_cluster.login.run(["scancel", early.id], user="alice")
    racing.before_requeue(f"os.system('scancel {racing.id}')")
    for job, shim in zip((early, racing), shims, strict=True):
        assert not shim("requeue", "train")
        assert shim("cancelled")
        shim.close()
        assert bare_cluster.wait_for_state(job.id, "CANCELLED")["Restarts"] == "0"


def test_no_requeue_is_obeyed(submit):
    job = submit("--no-requeue")
    shim = job.shim()
    for call in (["make_requeueable"], ["requeue", "train"]):
        with pytest.raises(RepriseError, match="--no-requeue"):
            shim(*call)
    assert job["JobState"] == "RUNNING"


def test_a_site_default_of_no_requeue_is_overridden(submit):
    with Cluster(slurm_conf="JobRequeue=0") as cluster:
        job = submit(cluster=cluster)
        assert job.shim()("requeue", "train")
        assert job["Restarts"] == "1"


def test_an_interactive_job_cannot_be_requeued(prepare, bare_cluster):
    job = prepare()
    bare_cluster.login.popen(["srun", *job.probe], user="alice")
    shim = job.shim()
    assert shim.allocation().attempt == 0
    with pytest.raises(RepriseError, match="salloc or srun"):
        shim("requeue", "train")


def test_a_full_comment_is_reported_and_kept(submit):
    job = submit(f"--comment={'x' * 1020}")
    with pytest.raises(RepriseError, match="--comment"):
        job.shim().allocation()
    assert job.comment().strip() == "x" * 1020


def test_a_job_that_timed_out_can_still_be_requeued(submit):
    job = submit("--time=10")
    shim = job.shim()
    shim.allocation()
    job.update("EndTime=now")
    wait_until(lambda: job["Reason"] == "TimeLimit", what="Slurm's next check of time limits")
    assert not shim("cancelled")
    assert shim("requeue", "train")
    assert job["Restarts"] == "1"

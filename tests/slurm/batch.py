"""A user's batch jobs on the testbed, and a way to follow many stories at once."""

import concurrent.futures
import os
import re
import shlex
from dataclasses import dataclass
from pathlib import Path

import pytest

from reprise_proto.units import parse_duration
from testbed import Cluster, wait_until
from tests.desk import Desk, stages

PATIENCE = 240
TOOLS = Path(os.environ.get("TESTBED_TOOLS", "/opt/reprise-test"))
STAGES = shlex.join(stages(3))
ENDED = ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "PREEMPTED", "NODE_FAIL", "OUT_OF_MEMORY")


def new_desk(cluster):
    desk = Desk.new(cluster.login, "alice")
    for program in Path(__file__).with_name("programs").glob("*.py"):
        desk.write(program.name, program.read_text())
    return desk


def own_partition(cluster, desk, node, *settings):
    """Changing its nodes decides where a job goes next, and disturbs no other job."""
    cluster.login.run(
        [
            "scontrol",
            "create",
            f"PartitionName={desk.name}",
            f"Nodes={node}",
            "GraceTime=20",
            *settings,
        ]
    )
    return f"--partition={desk.name}"


def enrich(cluster, node):
    """Gives it an instruction set that the other nodes lack."""
    richer, text = cluster.state / "cpuinfo", Path("/proc/cpuinfo").read_text()
    richer.write_text(re.sub(r"(?m)^((?:flags|Features)\s*:.*)", r"\1 avx1024", text))
    cluster.hosts[node].run(["mount", "--bind", richer, "/proc/cpuinfo"])


def submit(cluster, script, *options, desk=None, verb=("sbatch",), arguments=()):
    desk = desk or new_desk(cluster)
    desk.write("job.sh", script if script.startswith("#!") else f"#!/bin/bash\n{script}\n")
    argv = [*verb, "--parsable", "--output=out", "--error=err", *options, "job.sh", *arguments]
    return Batch(cluster, desk, desk.run(argv).stdout.strip())


def reprise_submit(cluster, script, *options, **more):
    return submit(cluster, script, *options, verb=("reprise", "sbatch"), **more)


@dataclass
class Batch:
    cluster: Cluster
    desk: Desk
    id: str
    _shortened: bool = False

    def __getitem__(self, field):
        return self.cluster.job(self.id)[field]

    def read(self, name):
        path = self.desk.folder / name
        return path.read_text(errors="replace") if path.exists() else ""

    def until(self, condition, what):
        try:
            return wait_until(condition, PATIENCE, what)
        except (TimeoutError, AssertionError) as error:
            logs = "".join(log.read_text() for log in self.cluster.logs.glob("n?-agent.log"))
            own = [line for line in logs.splitlines() if f"slurm-{self.id}-" in line]
            error.add_note("\n".join([str(self.cluster.job(self.id)), self.read("err"), *own]))
            raise

    def wait_for(self, text, file="out", times=1):
        looks = iter(range(1, 10**6))

        def seen():
            ended = next(looks) % 20 == 0 and self["JobState"] in ENDED
            found = self.read(file).count(text) >= times
            assert found or not ended, f"no {text!r}: {self.read('err')}"
            return found

        self.until(seen, f"{text!r} in {file}")
        return self

    def restarted(self, count=1):
        """Until Slurm has requeued it that often. Its next slice is ten minutes again."""

        def seen():
            fields = self.cluster.job(self.id)
            enough = int(fields["Restarts"]) >= count
            assert enough or fields["JobState"] not in ENDED, self.read("err")
            return enough

        self.until(seen, f"restart {count}")
        if self._shortened:
            self._shortened = False
            self.update("TimeLimit=10")
        return self

    def continued(self, count=1):
        self.restarted(count)
        return self.wait_for("continuing", "err", count)

    def ends(self, state="COMPLETED", restarts=None):
        fields = self.until(
            lambda: (now := self.cluster.job(self.id))["JobState"] in ENDED and now, "its end"
        )
        assert fields["JobState"] in state.split("|"), (fields["JobState"], self.read("err"))
        assert restarts is None or int(fields["Restarts"]) == restarts, self.read("err")
        return fields

    def finishes(self, restarts=None, state="COMPLETED"):
        """Lets a job of `STAGES` end, and proves that it was continued and not started again."""
        self.desk.write("go")
        self.ends(state, restarts)
        self.desk.assert_continued(stages(3))

    def has_run(self, seconds):
        self.until(lambda: parse_duration(self["RunTime"]) >= seconds, f"{seconds} s to pass")

    def control(self, *words):
        """As the administrator."""
        return self.cluster.login.run(["scontrol", *words])

    def update(self, *settings):
        self.control("update", f"JobId={self.id}", *settings)

    def send_next_to(self, nodes):
        self.control("update", f"PartitionName={self.desk.name}", f"Nodes={nodes}")

    def run_out_of_time(self, seconds=30):
        self._shortened = True
        scontrol = ["scontrol", "update", f"JobId={self.id}", f"EndTime=now+{seconds}"]

        def accepted():
            """Slurm refuses "now" if the second is over when the request arrives."""
            done = self.cluster.login.run(scontrol, check=False)
            assert not done.returncode or "Invalid time" in done.stderr, done.stderr
            return not done.returncode

        wait_until(accepted, 60, "Slurm to take the new limit")

    def cancel(self, *options):
        self.desk.run(["scancel", *options, self.id])

    def listed(self):
        """Its entries in `reprise ls`."""
        jobs = self.desk.json("ls")["jobs"]
        return [job for job in jobs if re.match(rf"slurm-{self.id}\b", job["name"])]

    @property
    def name(self):
        return self.listed()[0]["name"]


class Stories:
    """Tests that mostly wait for Slurm, and so run at once, in threads, on one cluster."""

    def __init__(self):
        self._stories = {}
        self._running = {}

    def __call__(self, story):
        self._stories[story.__name__] = story
        return story

    def test(self):
        """The test function, with one case for each story. Its module provides `cluster`."""

        @pytest.mark.timeout(900)
        @pytest.mark.parametrize("story", self._stories)
        def test_story(story, cluster, request):
            def key(item):
                return item.callspec.params.get("release"), item.callspec.params["story"]

            if key(request.node) not in self._running:
                pool = concurrent.futures.ThreadPoolExecutor(len(self._stories))
                for item in request.session.items:
                    if item.function is test_story and key(item)[0] == key(request.node)[0]:
                        self._running[key(item)] = pool.submit(self._stories[key(item)[1]], cluster)
            self._running[key(request.node)].result()

        return test_story

"""What is decided without Slurm: limits, placement, and the meaning of command lines."""

import subprocess
from pathlib import Path

import pytest

from reprise_agent.runs.slices import open_slice
from reprise_cli import report
from reprise_core.settings import load_settings
from reprise_proto.errors import RepriseError
from reprise_proto.v1.agent_pb2 import Job
from reprise_proto.v1.record_pb2 import JobDescription, JobRecord
from reprise_shim.job_requests import name_for
from reprise_shim.limits import Slice, why_last
from reprise_shim.slurm import allocation, slots
from reprise_shim.slurm.placement import Hardware, twins, unlike
from reprise_shim.slurm.policy import Policy
from reprise_shim.slurm.step import Step
from tests.desk import REPRISE

pytestmark = pytest.mark.slurm


def scheduled(identity="a", **account):
    wishes = {"scheduler": "slurm", "total_seconds": 1000, "most_requeues": 2}
    return JobDescription(identity=identity, scheduling=wishes | account)


@pytest.mark.parametrize(
    ("account", "spent", "why"),
    [
        ({"slices": 2}, Slice(100, 90, 80), None),
        ({"slices": 3}, Slice(100, 90, 80), "--max-requeues"),
        ({"used_seconds": 910}, Slice(100, 90, 80), "--total-time"),
        ({}, Slice(100, 95, 5), "starting and saving"),
        ({}, Slice(100, 20, 1), None),  # preempted early
        ({}, Slice(100, 95, 30), None),  # costly, but it gets somewhere
        ({}, Slice(None, 95, 0), None),
    ],
)
def test_the_last_slice(account, spent, why):
    said = why_last(scheduled(**account).scheduling, spent)
    assert why in said if why else said is None


def test_the_account_follows_one_submission():
    former = JobRecord(job=scheduled(slices=3, used_seconds=500, began=100, retries=1))
    same, resubmitted = scheduled(), scheduled("b")
    for job in (same, resubmitted):
        open_slice(job, former, ran_until=110, now=9000)
    counts = [
        (s.slices, s.used_seconds, s.retries) for s in (same.scheduling, resubmitted.scheduling)
    ]
    assert counts == [(4, 510, 0), (1, 0, 0)]
    with pytest.raises(RepriseError, match="--total-time"):
        open_slice(scheduled(), former, ran_until=600, now=9000)


def test_refused_restores_are_no_slices():
    job = scheduled(slices=3, used_seconds=500, began=100)
    record = JobRecord(job=job, claim={"node": "a"}, checkpoints=[{"created": 130}])
    for retries, now in enumerate((1000, 2000, 3000)):
        open_slice(job := scheduled(), record, ran_until=150 if not retries else now - 9, now=now)
        account = job.scheduling
        assert (account.slices, account.used_seconds, account.retries) == (4, 550, retries)
        assert (account.former_node, account.lost_seconds) == ("a", 20)
        account.never_ran = True
        record = JobRecord(job=job, claim={"node": "b"}, checkpoints=record.checkpoints)
    listed = Job(description=job, state="INTERRUPTED", updated=3009, checkpoints=record.checkpoints)
    assert (report.slices_of(listed), report.seconds_used(listed)) == (3, 550)
    assert report.at_risk(listed) == "20s"


def test_a_job_is_found_by_its_id():
    ids = {"one": "7", "8": "1", "other": "8", "task": "9_0", "rank.0": "9_1", "rank.1": "9_1"}
    jobs = [Job(name=name, description=scheduled(job_id=each)) for name, each in ids.items()]
    assert [name_for(each, jobs) for each in ("7", "8", "9_0", "5")] == ["one", "8", "task", "5"]
    for shared, names in (("9", "task, rank.0, rank.1"), ("9_1", ": rank.0, rank.1")):
        with pytest.raises(RepriseError, match=names):
            name_for(shared, jobs)


def test_placement():
    def node(features, gpu=""):
        return Hardware(frozenset(features.split()), frozenset(gpu.split()), "64")

    nodes = {
        "a": node("zen3 rack1", "a100"),
        "b": node("zen3 rack2", "h100"),
        "c": node("zen4 rack1", "a100"),
        "d": node("zen4 rack1", "a100"),
    }
    assert unlike(nodes, "a", [], uses_gpus=False) == set()
    assert unlike(nodes, "a", [], uses_gpus=True) == {"b"}
    assert unlike(nodes, "a", ["zen*"], uses_gpus=False) == {"c", "d"}
    assert twins(nodes, "c", origin="a") == {"c", "d"}
    assert twins(nodes, "c", origin="d") == {"c"}


def test_the_polling_rate():
    graces = (0, None, 4, 120, 3600)
    assert [Policy(True, False, False, grace).poll_seconds for grace in graces] == [
        60,
        10,
        5,
        30,
        60,
    ]


@pytest.mark.parametrize(
    ("line", "tasks", "cpus", "gpus", "seconds"),
    [
        ("prog -n 9", 4, 4, None, None),
        ("-uln2 -c 3 --exclusive prog", 2, 6, None, None),
        ("--ntasks 2 --cpus-per-t=2 --gpus-per-task=1 -t1:30 prog", 2, 4, 2, 90),
        ("-N1 --mem 4G --overlap --gres=gpu:a100:2 --time=1-2 prog", 4, 0, 2, 93600),
        ("--tasks-per-node=3 --whole prog", 3, 3, None, None),
        ("-K --cpu-bind none --gres gpu -n1 prog", 1, 1, 1, None),
    ],
)
def test_srun_lines(line, tasks, cpus, gpus, seconds):
    step, job = Step.parse(line.split()), {"SLURM_NTASKS": "4"}
    assert step.command[0] == "prog"
    assert (step.tasks(job, 1, 1), step.cpus(job, tasks, 8)) == (tasks, cpus)
    assert (step.gpus(tasks, 1), step.seconds()) == (gpus, seconds)


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("--pty x", "--pty needs Slurm's own srun"),
        ("--container-image=a x", "a plugin's"),
        ("--ntaks=2 x", "no option --ntaks here.\nDid you mean --ntasks"),
        ("--ov x", "--overcommit or --overlap or"),
        ("-Y x", "no option -Y"),
        ("-N2 x", "2 nodes"),
        ("-n9 x", "9 CPUs"),
        ("-nx x", "cannot be 'x'"),
    ],
)
def test_srun_lines_that_cannot_be_served(line, complaint):
    def serve():
        slots.take(Step.parse(line.split()), {"SLURM_CPUS_ON_NODE": "8"})

    with pytest.raises(RepriseError, match=complaint):
        serve()


def test_bash_and_srun_follow_an_allocation_alike(tmp_path):
    odd = "a'b\"\n$(exit) *"
    old = {
        "SLURM_JOB_ID": "1",
        "SLURM_GONE": "x",
        "SLURM_OWN": "x",
        "SLURM_OFF": "x",
        "SLURM_A": odd,
    }
    start = old | allocation.publish(tmp_path, old, False) | {"SLURM_OWN": "mine"}
    del start["SLURM_OFF"]
    next(tmp_path.glob("stamp-*")).unlink()
    new = {"SLURM_JOB_ID": "1", "SLURM_OWN": "y", "SLURM_OFF": "y", "SLURM_A": "", "SLURM_NEW": odd}
    allocation.publish(tmp_path, new, False)

    follow = Path(allocation.__file__).with_name("follow.bash")
    bash = ["/bin/bash", "-euc", '. "$0"; set -x; env -0', follow]
    ran = subprocess.run(bash, env=start, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert ran.stderr == "+ env -0\n"
    in_bash = dict(entry.split("=", 1) for entry in ran.stdout.split("\0")[:-1])
    expected = {"SLURM_JOB_ID": "1", "SLURM_OWN": "mine", "SLURM_A": "", "SLURM_NEW": odd}
    for variables in (in_bash, allocation.followed(start)):
        assert {n: v for n, v in variables.items() if n.startswith("SLURM")} == expected


@pytest.mark.parametrize(
    ("words", "script", "complaint"),
    [
        (["missing.sh"], b"", "cannot read the script missing.sh"),
        ([], b"", "not a batch script"),
        ([], b"\xef\xbb\xbf#!/bin/sh\n", "byte order mark"),
        ([], b"#!/bin/sh\r\ntrue\r\n", "line breaks"),
        ([], b"#!/bin/sh\n#SBATCH -t1\r\ntrue\r\n", "line breaks"),
        ([], b"#!/bin/sh\n#SBATCH --slice 4h\n", "#REPRISE --slice 4h"),
        ([], b"#!/bin/sh\n#REPRISE --time=1\n", "'--time=1', which is no option"),
        ([], b"#!/bin/sh\n#REPRISE --slice=soon\n", "--slice cannot be"),
        (["--store=/dev/null/store"], b"#!/bin/sh\n", "no folder at /dev/null"),
        (["--store=ftp://host/store"], b"#!/bin/sh\n", "ftp:// address"),
        (["--wrap", "a", "b"], b"", "--wrap takes one command"),
        (["--notify", "KILL"], b"#!/bin/sh\n", "USR1"),
        (["--max-requeues=-1"], b"#!/bin/sh\n", "whole number"),
        (["--slice"], b"#!/bin/sh\n", "needs a value"),
        (["--from=warm"], b"#!/bin/sh\n", "reprise run --from"),
        (["-N1", ":", "-N1"], b"#!/bin/sh\n", "--notify"),
    ],
)
def test_bad_submissions(words, script, complaint, tmp_path):
    nowhere = {"PATH": str(tmp_path), "HOME": str(tmp_path)}
    argv = [REPRISE, "sbatch", *words]
    ran = subprocess.run(argv, input=script, capture_output=True, cwd=tmp_path, env=nowhere)
    assert ran.returncode == 125
    assert complaint in ran.stderr.decode()


def test_help_lists_reprises_options():
    said = subprocess.run([REPRISE, "sbatch", "-t5", "--help"], capture_output=True, text=True)
    assert "--total-time TIME" in said.stdout
    assert "--exclude" not in said.stdout


def test_the_sites_example_file_loads():
    settings = load_settings(Path(__file__).parents[2] / "integration/slurm/reprise.toml")
    assert settings.total_time < settings.total_time_ceiling
    assert "zen*" in settings.node_kinds

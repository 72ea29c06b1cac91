"""Where the stand-in `srun` puts tasks, and how many nodes a script is submitted with."""

import pytest

from reprise_agent.runs.membership import poll_seconds
from reprise_proto.errors import RepriseError
from reprise_shim.slurm import flags, hostlist
from reprise_shim.slurm.layout import layouts
from reprise_shim.slurm.script import Script
from reprise_shim.slurm.step import Step
from reprise_shim.slurm.submit_checks import node_count

pytestmark = pytest.mark.multinode
JOB = {"SLURM_JOB_NODELIST": "n[1-3]", "SLURM_JOB_CPUS_PER_NODE": "1,4(x2)"}


def test_lists():
    assert hostlist.names("r[1-2]n[09-10],m") == ["r1n09", "r1n10", "r2n09", "r2n10", "m"]
    assert hostlist.spelled(hostlist.counts("4(x2),4,2")) == "4(x3),2"
    with pytest.raises(RepriseError, match="not a list"):
        hostlist.names("n[1-")


@pytest.mark.parametrize(
    ("line", "variables", "expected"),
    [
        ("", {}, ["n1:0 n2:1 n3:2"]),
        ("", {"SLURM_NTASKS": "6"}, ["n1:0 n2:123 n3:45"]),
        ("-n6 -m cyclic", {}, ["n1:0 n2:135 n3:24"]),
        ("--ntasks-per-node=1", {"SLURM_NTASKS": "9"}, ["n1:0 n2:1 n3:2"]),
        ("-N1 -w n3", {"SLURM_NTASKS": "6", "SLURM_NTASKS_PER_NODE": "2"}, ["n3:01"]),
        ("-n2 -w n[2-3]", {}, ["n2:0 n3:1"]),
        ("-N2 -w n3", {}, ["n1:0 n3:1", "n2:0 n3:1"]),
        ("-n1", {}, ["n1:0", "n2:0", "n3:0"]),
        ("-x n2", {}, ["n1:0 n3:1"]),
        ("-r1 -N1-9", {}, ["n2:0 n3:1"]),
    ],
)
def test_layouts(line, variables, expected):
    found = layouts(Step.parse([*line.split(), "prog"]), JOB | variables)
    shown = [
        " ".join(f"{node.name}:{''.join(map(str, ranks))}" for node, ranks in layout.items())
        for layout in found
    ]
    assert shown == expected


@pytest.mark.parametrize(
    ("line", "complaint"), [("-N4", "4 nodes"), ("-w n9", "n9 is not"), ("-x n[1-3]", "have 0")]
)
def test_impossible_layouts(line, complaint):
    with pytest.raises(RepriseError, match=complaint):
        layouts(Step.parse([*line.split(), "prog"]), JOB)


@pytest.mark.parametrize(
    ("header", "count"),
    [
        ("#SBATCH -n64", 1),
        ("#SBATCH -J x -N2-4 # wide", 2),
        ("#SBATCH -n9 --tasks-per-node 4", 3),
        ("#PBS -l nodes=5:ppn=4", 5),
    ],
)
def test_the_count_of_nodes_is_fixed_at_submission(header, count):
    script = Script("job.sh", "", f"#!/bin/sh\n{header}\n".encode())
    assert node_count(script, script.directives("#SBATCH", flags.SBATCH)) == count


def test_many_nodes_are_written_as_ranges():
    nodes = {f"gpu-node{n:03}" for n in range(900) if n != 7} | {"n9", "n10", "login", "r1n1"}
    written = hostlist.ranged(nodes)
    assert "gpu-node[000-006,008-899]" in written
    assert sorted(hostlist.names(written)) == sorted(nodes)


def test_parts_list_the_store_less_and_less_while_nothing_happens():
    assert poll_seconds(2) == 0.25
    assert poll_seconds(2, quiet=60) == 2.5
    assert all(poll_seconds(parts, quiet=600) >= parts / 50 for parts in range(2, 1000))

"""MPI steps that are stopped, and continued on other nodes."""

import pytest

from testbed import Cluster
from tests.desk import REPRISE
from tests.mpi.libraries import MPICH, OPEN_MPI_4, OPEN_MPI_5, desk_with, result
from tests.slurm.batch import STAGES, own_partition, reprise_submit, submit

pytestmark = [
    *(pytest.mark.mpi, pytest.mark.slow, pytest.mark.timeout(900)),
    pytest.mark.xdist_group("mpi-surviving"),
]
WAIT = "until [ -e go ]; do sleep 0.2; done"


@pytest.fixture(scope="module")
def cluster():
    with Cluster(REPRISE, own_networks=True, slurm_conf="MpiDefault=pmix") as cluster:
        yield cluster


def script_for(libraries, tasks, midway):
    """Three steps of each library are under way at the stop, and one more begins after it.

    In the third, the last task has yet to start its program, and the others wait in MPI_Init
    if `midway`. Otherwise none has started.
    """
    lines = []
    for each in libraries:
        srun, program = f"srun --overlap -n{tasks}", f"./{each.name}-c"
        late = f"[ $SLURM_PROCID != {tasks - 1} ] || {WAIT}" if midway else WAIT
        lines += [
            f"{srun} --mpi={each.type} sh -c '{late}; {program}' >{each.name}-late &",
            f"{srun} {program} go >{each.name}-first &",
            f"{srun} {each.python} world.py go >{each.name}-python &",
        ]
    lines += [f"srun --overlap -n{tasks} sh -c 'printf x >>starts; {WAIT}'", "wait"]
    lines += [f"srun -n{tasks} ./{each.name}-f90 >{each.name}-second" for each in libraries]
    return "\n".join(lines)


def start(cluster, built, libraries, nodes, tasks, *, midway=True, **variables):
    desk = desk_with(cluster, built)
    desk.env |= variables
    options = (own_partition(cluster, desk, nodes), f"-N{len(nodes.split(','))}", f"-n{tasks}")
    script = script_for(libraries, tasks, midway)
    job = reprise_submit(cluster, script, "--time=10", *options, desk=desk)
    return job.wait_for("x", "starts", tasks * (2 * len(libraries) + 1))


def finish(job, libraries, expected):
    starts = job.read("starts")
    job.desk.write("go")
    job.ends(restarts=1)
    for each in libraries:
        for step in ("first", "python", "late", "second"):
            assert job.read(f"{each.name}-{step}") == expected, (each.name, step, job.read("err"))
    assert "srun (reprise)" not in job.read("err"), job.read("err")
    assert job.read("starts") == starts
    assert job.listed()[0]["slices"] == 2


@pytest.mark.parametrize(
    ("libraries", "nodes", "following", "tasks", "near", "how"),
    [
        ([OPEN_MPI_4, OPEN_MPI_5], "n1", "n2", 2, 2, {}),
        ([OPEN_MPI_4, OPEN_MPI_5], "n1,n2", "n[2-3]", 3, 2, {}),
        ([MPICH], "n1", "n2", 2, 2, {"midway": False}),  # UCX would take it for two nodes.
        ([MPICH], "n1", "n2", 2, 2, {"MPIR_CVAR_CH4_NETMOD": "ofi"}),
        ([MPICH], "n1,n2", "n[2-3]", 3, 2, {}),
    ],
    ids=["openmpi-one-node", "openmpi-two-nodes", "mpich-ucx", "mpich-ofi", "mpich-two-nodes"],
)
def test_a_time_limit(cluster, built, libraries, nodes, following, tasks, near, how):
    job = start(cluster, built, libraries, nodes, tasks, **how)
    job.send_next_to(following)
    job.run_out_of_time()
    job.continued()
    assert job["NodeList"] == following
    finish(job, libraries, result(tasks, near))


def test_a_dead_node(built):
    libraries, options = [OPEN_MPI_4, MPICH], {"agent_config": 'heartbeat = "12s"'}
    with Cluster(REPRISE, own_networks=True, **options) as cluster:
        job = start(cluster, built, libraries, "n1,n2", 2)
        job.desk.reprise("checkpoint", job.id)
        job.send_next_to("n[1-3]")
        cluster.hosts["n2"].crash()
        job.control("update", "NodeName=n2", "State=DOWN", "Reason=dead")
        finish(job.continued(), libraries, result(2, 1))


SHORT_STEPS = """#!/bin/bash
#SBATCH --nodes=2 --ntasks-per-node=1 --time=10
for round in $(seq 12); do
    for library in openmpi4 mpich; do echo "$round $(srun ./$library-c)"; done
    [ $round != 11 ] || until [ -e go ]; do srun ./openmpi4-c >/dev/null || exit; done
done
"""


def test_stops_at_whichever_moment_of_short_steps(cluster, built):
    job = reprise_submit(cluster, SHORT_STEPS, desk=desk_with(cluster, built))
    for count in (1, 2):
        job.wait_for("size", times=len(job.read("out").splitlines()) % 20 + 1)
        job.control("requeue", job.id)
        job.continued(count)
    job.desk.write("go")
    job.ends(restarts=2)
    assert job.read("out") == "".join(2 * f"{number} {result(2, 1)}" for number in range(1, 13))


def test_without_a_site_agent_a_default_of_pmix_is_no_obstacle():
    with Cluster(slurm_conf="MpiDefault=pmix") as cluster:
        script = f"srun printenv PMIX_RANK >rank; srun {STAGES}"
        job = submit(cluster, script, verb=(REPRISE, "sbatch"))
        job.wait_for("stage 0").control("requeue", job.id)
        job.continued().finishes(restarts=1)
        assert job.read("rank") == "0\n"
        said = job.desk.run([REPRISE, "sbatch", "--test-only", "-N2", "--wrap=true"]).stderr
        assert "needs a site agent" in said

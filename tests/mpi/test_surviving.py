"""MPI steps that are stopped, and continued on other nodes."""

import pytest

from testbed import Cluster
from tests.desk import REPRISE
from tests.mpi.libraries import MPICH, OPEN_MPI_4, OPEN_MPI_5, desk_with, result
from tests.slurm.batch import own_partition, reprise_submit

pytestmark = [
    *(pytest.mark.mpi, pytest.mark.slow, pytest.mark.timeout(900)),
    pytest.mark.xdist_group("mpi-surviving"),
]


@pytest.fixture(scope="module")
def cluster():
    with Cluster(REPRISE, own_networks=True, slurm_conf="MpiDefault=pmix") as cluster:
        yield cluster


def script_for(libraries, tasks):
    """Three steps of each library are under way at the stop, and one more begins after it.

    In the third, the last task has yet to start its program, and the others wait in MPI_Init.
    """
    lines = []
    for each in libraries:
        srun, program = f"srun --overlap -n{tasks}", f"./{each.name}-c"
        late = f"[ $SLURM_PROCID != {tasks - 1} ] || until [ -e go ]; do sleep 0.2; done"
        lines += [
            f"{srun} --mpi={each.type} sh -c '{late}; {program}' >{each.name}-late &",
            f"{srun} {program} go >{each.name}-first &",
            f"{srun} {each.python} world.py go >{each.name}-python &",
        ]
    lines += [f"srun --overlap -n{tasks} sh -c 'printf x >>starts; {WAIT}'", "wait"]
    lines += [f"srun -n{tasks} ./{each.name}-f90 >{each.name}-second" for each in libraries]
    return "\n".join(lines)


WAIT = "until [ -e go ]; do sleep 0.2; done"


def start(cluster, built, libraries, nodes, tasks):
    desk = desk_with(cluster, built)
    options = (own_partition(cluster, desk, nodes), f"-N{len(nodes.split(','))}", f"-n{tasks}")
    job = reprise_submit(cluster, script_for(libraries, tasks), "--time=10", *options, desk=desk)
    return job.wait_for("x", "starts", tasks * (2 * len(libraries) + 1))


def finish(job, libraries, expected):
    starts = job.read("starts")
    job.desk.write("go")
    job.ends(restarts=1)
    for each in libraries:
        for step in ("first", "python", "late", "second"):
            assert job.read(f"{each.name}-{step}") == expected, (each.name, step, job.read("err"))
    assert job.read("starts") == starts
    assert job.listed()[0]["slices"] == 2


@pytest.mark.parametrize(
    ("libraries", "nodes", "following", "tasks", "near"),
    [
        ([OPEN_MPI_4, OPEN_MPI_5], "n1", "n2", 2, 2),
        ([OPEN_MPI_4, OPEN_MPI_5], "n1,n2", "n[2-3]", 3, 2),
        ([MPICH], "n1", "n2", 2, 2),
        ([MPICH], "n1,n2", "n[2-3]", 2, 1),
    ],
    ids=["openmpi-one-node", "openmpi-two-nodes", "mpich-one-node", "mpich-two-nodes"],
)
def test_a_time_limit(cluster, built, libraries, nodes, following, tasks, near):
    job = start(cluster, built, libraries, nodes, tasks)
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

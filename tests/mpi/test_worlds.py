"""`srun` makes one world of a step's tasks, and ends all of it when one fails."""

import pytest

from testbed import Cluster
from tests.desk import REPRISE
from tests.mpi.libraries import LIBRARIES, MPICH, OPEN_MPI_4, OPEN_MPI_5, desk_with, result
from tests.slurm.batch import reprise_submit

pytestmark = [pytest.mark.mpi, pytest.mark.slow, pytest.mark.xdist_group("mpi-worlds")]
each_library = pytest.mark.parametrize("library", LIBRARIES, ids=lambda library: library.name)


@pytest.fixture(scope="module")
def cluster():
    with Cluster(REPRISE, own_networks=True) as cluster:
        yield cluster


def run(cluster, built, lines, *options):
    """`lines` has what each should print."""
    script = "\n".join(f"echo {number}; {line}" for number, line in enumerate(lines))
    job = reprise_submit(cluster, script, "--time=10", *options, desk=desk_with(cluster, built))
    job.ends("COMPLETED|FAILED")
    expected = "".join(f"{number}\n{text}" for number, text in enumerate(lines.values()))
    assert job.read("out") == expected, job.read("err")
    return job


@each_library
@pytest.mark.parametrize("nodes", [1, 2])
def test_every_language_and_every_way_to_name_the_type(cluster, built, library, nodes):
    name, other = library.name, {"pmix": "pmi2", "pmi2": "pmix_v4"}[library.type]
    lines = [
        f"srun --mpi={library.type} ./hidden ./{name}-c",
        f"SLURM_MPI_TYPE={library.type} srun --export=HOME ./hidden ./{name}-f90",
        f"srun {library.python} world.py",
        f"srun --mpi={other} -m cyclic env A=b ./{name}-c",
    ]
    whole = result(3, 3 if nodes == 1 else 2)
    job = run(cluster, built, dict.fromkeys(lines, whole), f"--nodes={nodes}", "--ntasks=3")
    assert job["JobState"] == "COMPLETED"
    assert "srun (reprise)" not in job.read("err")


def test_less_usual_steps(cluster, built):
    fetching = "OMPI_MCA_pmix_base_async_modex=1 OMPI_MCA_pmix_base_collect_data=0"
    own_pmix = f"PATH={OPEN_MPI_5.prefix}/bin:$PATH"
    summary = "MPIR_CVAR_DEBUG_SUMMARY=1"
    provider = "grep -o 'libfabric provider: [a-z]*'"
    lines = {
        "srun -n3 --mpi=pmi2 ./pmi2": "a;b=0 a;b=1 a;b=2 (vector,(0,1,2),(1,1,1))\n",
        f"{fetching} srun -n2 ./openmpi4-c": result(2, 1),
        f"{fetching} {own_pmix} srun -n2 ./openmpi5-c": result(2, 1),
        "srun -N1 -n2 -r1 ./openmpi4-c": result(2, 2),
        "srun -n1 --mpi=pmix ./openmpi4-c": result(1, 1),
        "srun -n2 ./openmpi4-c & srun -n2 ./openmpi4-c; wait": 2 * result(2, 1),
        "srun -n2 --mpi=none ./mpich-c": 2 * result(1, 1),
        f"{summary} srun -n3 ./mpich-c | {provider}": "libfabric provider: tcp\n",
        "srun -n2 env | grep -c ^PMI": "0\n",
        "srun --mpi=list 2>&1 | grep -c pmi2": "1\n",
        "TYPE=cray_shasta; srun --mpi=$TYPE true 2>&1 | grep -c 'type cray_shasta'": "1\n",
    }
    run(cluster, built, lines, "--nodes=2", "--ntasks-per-node=2")


@each_library
def test_a_failure_ends_the_step_on_every_node(cluster, built, library):
    srun, program = f"srun --mpi={library.type}", f"./{library.name}-c"
    lines = {
        f"FAULT=abort {srun} ./hidden {program}; echo $?": "7\n",
        f"FAULT=kill {srun} {program} || echo failed": "failed\n",
        f"{srun} sh -c '[ $SLURM_PROCID = 2 ] || {program}'; echo $?": "1\n",
        f"{srun} sh -c '[ $SLURM_PROCID = 1 ] && exit 5; {program}'; echo $?": "5\n",
        f"{srun} sh -c '{program} && exit $SLURM_PROCID'; echo $?": result(3, 2) + "2\n",
        f"srun -n2 pgrep -x {library.name}-c": "",
        "srun -n2 ls /dev/shm | grep segment": "",
    }
    said = run(cluster, built, lines, "--nodes=2", "--ntasks=3").read("err")
    assert "task 2 has aborted with code 7, so the step is ended" in said
    assert "MPI_ABORT" in said.upper()
    assert said.count("so the step is ended") == 4


@pytest.mark.parametrize("library", [OPEN_MPI_4, MPICH], ids=lambda library: library.type)
def test_the_sites_default(built, library):
    with Cluster(REPRISE, own_networks=True, slurm_conf=f"MpiDefault={library.type}") as cluster:
        launcher = f"PATH=${{PATH%%:*}}:{library.prefix}/bin:$PATH mpirun --bind-to none"
        lines = {
            f"srun ./hidden ./{library.name}-c": result(2, 1),
            f"{launcher} ./{library.name}-c": result(2, 1),
            "srun sh -c '[ $SLURM_PROCID = 1 ] && exit 3; sleep 3; echo on'; echo $?": "on\n3\n",
            "srun printenv PMI_SIZE": "2\n2\n" * (library is MPICH),
        }
        run(cluster, built, lines, "--nodes=2", "--ntasks-per-node=1")

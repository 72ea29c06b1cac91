"""Sites that are unlike the testbed's, and a real simulation."""

import pytest

from testbed import Cluster
from tests.desk import PYTHON, REPRISE
from tests.slurm.batch import STAGES, new_desk, own_partition, reprise_submit, submit

pytestmark = [pytest.mark.slurm, pytest.mark.slow, pytest.mark.timeout(1800)]


def test_a_private_tmp_and_a_missing_agent():
    conf = "JobContainerType=job_container/tmpfs\nPrologFlags=Contain"
    files = {"job_container.conf": "AutoBasePath=true\nBasePath=/run/jobs\n"}
    with Cluster(
        REPRISE, slurm_conf=conf, files=files, agent_config='agent-wait = "10s"'
    ) as cluster:
        cluster.hosts["n2"].agent.stop()
        stranded = reprise_submit(cluster, STAGES, "--nodelist=n2")
        assert stranded.ends("FAILED", 0)["ExitCode"] == "125:0"
        assert "cannot reach the agent" in stranded.read("err")
        assert not stranded.read("starts")
        cluster.hosts["n2"].agent.start()

        desk = new_desk(cluster)
        script = f"echo kept >/tmp/note; {STAGES}; cp /tmp/note note"
        partition = own_partition(cluster, desk, "n1")
        job = reprise_submit(cluster, script, "--time=10", partition, desk=desk)
        job.wait_for("stage 0").send_next_to("n2")
        job.run_out_of_time()
        job.continued().finishes(restarts=1)
        assert job.read("note") == "kept\n"


def test_a_site_that_signals_every_process():
    with Cluster(REPRISE, slurm_conf="ProctrackType=proctrack/linuxproc") as cluster:
        desk = new_desk(cluster)
        desk.script("""
            import signal
            signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
            print("began")
            pause(0)
            print("result")
        """)
        job = reprise_submit(cluster, f"exec {PYTHON} job.py", desk=desk).wait_for("began")
        after = submit(
            cluster,
            "cp out seen",
            f"--dependency=afterok:{job.id}",
            "--output=/dev/null",
            "--error=/dev/null",
            desk=desk,
        )
        desk.reprise("checkpoint", job.id)
        job.control("requeue", job.id)
        job.continued().desk.write("go")
        after.ends()
        assert (job.read("seen"), job.read("starts")) == ("began\nresult\n", "x")


def test_a_submit_plugin_that_forbids_changes_is_named():
    plugin = """
        function slurm_job_submit() return slurm.SUCCESS end
        function slurm_job_modify() return slurm.ERROR end
    """
    with Cluster(
        REPRISE, slurm_conf="JobSubmitPlugins=lua", files={"job_submit.lua": plugin}
    ) as cluster:
        job = reprise_submit(cluster, STAGES)
        assert job.ends("FAILED")["ExitCode"] == "125:0"
        assert "job submit plugin" in job.read("err")


def test_a_heterogeneous_job_is_warned_and_requeued():
    script = f"""
        #SBATCH --nodes=1
        #SBATCH hetjob
        #SBATCH --nodes=1
        [ ! -e saved ] || exec echo loaded
        exec {PYTHON} job.py
    """.replace("        ", "")
    with Cluster(REPRISE) as cluster:
        desk = new_desk(cluster)
        desk.script("""
            import signal
            signal.signal(signal.SIGUSR1, lambda *_: (os.mknod("saved"), os._exit(0)))
            pause(0)
        """)
        job = reprise_submit(cluster, script, "--notify=USR1", "--time-limit=10s", desk=desk)
        job.wait_for("loaded")
        assert job.read("starts") == "x"


TOPOLOGY = """#include "oplsaa.ff/forcefield.itp"
#include "oplsaa.ff/spce.itp"
[ system ]
Water
[ molecules ]
"""
SIMULATION = """#!/bin/bash
#SBATCH --time=10 --cpus-per-task=1
set -e
printf x >>starts
gmx solvate -cs spc216.gro -box 2.2 -o water.gro -p water.top
gmx grompp -f md.mdp -c water.gro -p water.top -o md.tpr
srun gmx mdrun -deffnm md -nt 1 -reprod -nsteps "$1"
echo Potential | gmx energy -f md.edr -o energy.xvg -xvg none
"""
PARAMETERS = """dt = 0.001
coulombtype = reaction-field
rcoulomb = 0.9
rvdw = 0.9
gen-vel = yes
gen-seed = 1
tcoupl = v-rescale
tc-grps = System
tau-t = 0.1
ref-t = 300
ld-seed = 1
nstenergy = 500
"""


def test_gromacs_finishes_across_three_limits():
    with Cluster(REPRISE) as cluster:

        def prepared():
            desk = new_desk(cluster)
            for name, text in (
                ("water.top", TOPOLOGY),
                ("md.mdp", PARAMETERS),
                ("md.sh", SIMULATION),
            ):
                desk.write(name, text)
            return desk

        def cpu_seconds(steps):
            here = 'srun() { "$@"; }; export -f srun'  # or its CPU time would be slurmstepd's
            timed = f"{here}; TIMEFORMAT=%U; time bash md.sh {steps} >log 2>&1"
            return float(prepared().run(["bash", "-c", timed]).stderr)

        # Each shortened slice lasts until the next poll, so three cannot hold this much work.
        steps = str(round(2000 * 45 / (cpu_seconds(2000) - cpu_seconds(0))))
        plain = prepared()
        with (plain.folder / "log").open("w") as log:
            argv = ["bash", "md.sh", steps]
            reference = cluster.login.popen(
                argv, user="alice", cwd=plain.folder, stdout=log, stderr=log
            )
        job = reprise_submit(cluster, SIMULATION, desk=prepared(), arguments=[steps])
        job.wait_for("starting mdrun", "err")
        for limit in (1, 2, 3):
            job.run_out_of_time(0)
            job.continued(limit)
        assert reference.wait(1200) == 0
        job.ends()
        assert job.read("starts") == "x"
        for result in ("md.gro", "energy.xvg"):
            assert job.read(result) == plain.read(result)

"""Jobs that lose their node: to a job of higher priority, to maintenance, or to a crash."""

import pytest

from testbed import Cluster, wait_until
from tests.desk import REPRISE
from tests.slurm.batch import STAGES, new_desk, own_partition, reprise_submit, submit

pytestmark = [pytest.mark.slurm, pytest.mark.timeout(900)]

# A whole checkpoint must fit into KillWait where there is no grace time. This is Slurm's default.
KILL_WAIT = "KillWait=30\n"
MODES = {
    f"{mode.lower()}{grace}": f"PreemptMode={mode} GraceTime={grace}"
    for mode in ("REQUEUE", "CANCEL")
    for grace in (0, 60)
}


def _survive(cluster, release, choices, urgent):
    """`choices` are the options that put a job into each of MODES."""
    victims = [reprise_submit(cluster, STAGES, "--exclude=n2", choice) for choice in choices]
    # Nothing tells this one of a grace time but its polls, and its shell dies of SIGTERM.
    victims.append(submit(cluster, f"reprise run -- {STAGES}", "--exclude=n2", choices[-1]))
    # This one outstays its warning, so it is still there to be cancelled.
    deaf = "trap 'echo warned' USR1; echo up; while :; do sleep 0.5; done"
    cancelled = reprise_submit(cluster, deaf, "--notify=USR1", "--exclude=n2", choices[-1])
    for victim in victims:
        victim.wait_for("stage 0")
    cancelled.wait_for("up")
    winner = submit(cluster, "true", urgent, "--nodelist=n1", "--cpus-per-task=32")
    cancelled.wait_for("warned").cancel()
    winner.ends()
    for victim in victims:
        victim.restarted()
    for victim in victims[:-2]:
        victim.finishes()
    for victim in victims[-2:]:
        # Slurm 24.11 remembers a grace time across a requeue, and applies it to the job's real end.
        victim.finishes(state="COMPLETED|PREEMPTED" if release else "COMPLETED")
        assert victim.listed()[0]["exit_status"] == 0
    cancelled.ends("CANCELLED", 0)
    return victims[:-2] if release else victims


def test_preemption_by_partition(release):
    lines = [
        f"PartitionName={name} Nodes=ALL PriorityTier=1 {mode}" for name, mode in MODES.items()
    ]
    with Cluster(REPRISE, release=release, slurm_conf=KILL_WAIT + "\n".join(lines)) as cluster:
        _survive(cluster, release, [f"--partition={name}" for name in MODES], "--partition=high")


@pytest.mark.slow
def test_preemption_by_qos_and_what_accounting_shows(release):
    conf = KILL_WAIT + "PreemptType=preempt/qos"
    with Cluster(REPRISE, release=release, slurm_conf=conf, accounting=True) as cluster:

        def manage(*words):
            cluster.login.run(["sacctmgr", "--immediate", *words])

        for name, mode in MODES.items():
            manage("add", "qos", name, *mode.split())
        manage("add", "qos", "urgent", "Priority=100", f"Preempt={','.join(MODES)}")
        known = ["sbatch", "--test-only", "--qos=urgent", "--wrap=true"]
        wait_until(lambda: not cluster.login.run(known, check=False).returncode, what="the QOS")
        for victim in _survive(
            cluster, release, [f"--qos={name}" for name in MODES], "--qos=urgent"
        ):
            sacct = ["sacct", "-nPX", f"--jobs={victim.id}", "--format=State,ExitCode"]
            victim.until(
                lambda argv=sacct: cluster.login.run(argv).stdout == "COMPLETED|0:0\n", "sacct"
            )


@pytest.mark.slow
def test_maintenance_on_one_node_and_a_crash_of_the_other():
    conf = "JobRequeue=0\nPrivateData=jobs,usage,users,reservations"
    with Cluster(REPRISE, slurm_conf=conf, agent_config='heartbeat = "8s"') as cluster:
        desk = new_desk(cluster)
        window = ("StartTime=now+115", "Duration=60", "Users=root", "Nodes=n1", "Flags=MAINT")
        cluster.login.run(["scontrol", "create", "reservation", *window])
        options = (own_partition(cluster, desk, "n1"), "--time=60", "--time-min=1", "--every=15s")
        job = reprise_submit(cluster, STAGES, *options, desk=desk).wait_for("stage 0")
        assert job["TimeLimit"] in ("00:01:00", "00:02:00")
        job.control("update", "NodeName=n1", "State=DRAIN", "Reason=maintenance")
        job.send_next_to("n1,n2")
        job.restarted().update("TimeLimit=10")
        job.continued()
        assert job["NodeList"] == "n2"

        sliced = reprise_submit(cluster, "true", "--slice=4h", "--time=1")
        assert sliced.ends("FAILED")["ExitCode"] == "125:0"
        assert "PrivateData" in sliced.read("err")

        desk.write("go-0")
        job.wait_for("stage 1")
        last = job.listed()[0]["checkpoints"][0]["sequence"]
        job.until(
            lambda: job.listed()[0]["checkpoints"][0]["sequence"] > last + 1, "a periodic one"
        )
        cluster.hosts["n2"].crash()
        job.control("delete", "ReservationName=root_1")
        job.control("update", "NodeName=n1", "State=RESUME")
        job.control("update", "NodeName=n2", "State=DOWN", "Reason=dead")
        job.restarted(2).finishes(restarts=2)

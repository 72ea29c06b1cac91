"""What a newer Slurm puts around a job, and renews at each requeue."""

import shlex

import pytest

from testbed import Cluster, cgroups
from tests.desk import PYTHON, REPRISE, stages
from tests.isolation.sandbox import start_under
from tests.multinode.group import Group
from tests.slurm import batch
from tests.slurm.batch import STAGES, reprise_submit

OWN_PIDS = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"]


def test_open_files_of_its_cgroup_follow_it(own_site, new_desk):
    desk = new_desk(own_site.add_host("a", own_cgroups=True))
    top = "/sys/fs/cgroup" + ("" if cgroups.only_v2() else "/freezer")

    def allocated(number):
        script = f"""
            rmdir {top}/job_*/step {top}/job_* 2>/dev/null; mkdir -p {top}/job_{number}/step
            echo 0 >{top}/job_{number}/step/cgroup.procs; exec "$@"
        """
        return start_under(desk, ["sh", "-c", script, "sh"], job)

    job = desk.script(f"""
        names = ["job_7/step", "job_7", "."]
        files = [open(f"{top}/{{name}}/cgroup.procs") for name in names]
        for step in range(2):
            pause(step)
            paths = (os.readlink(f"/proc/self/fd/{{file.fileno()}}") for file in files)
            print(*(path.removeprefix("{top}") for path in paths))
        print(str(os.getpid()) in files[0].read().split())
    """)
    desk.reach(allocated(7), 0).evict()
    desk.reach(allocated(8), 1).evict()
    desk.write("go")
    allocated(9).expect(0)
    line = "/job_{0}/step/cgroup.procs /job_{0}/cgroup.procs /cgroup.procs\n"
    assert desk.read("out") == line.format(8) + line.format(9) + "True\n"
    assert desk.read("starts") == "x"


@pytest.mark.parametrize("around", [(1, 1, 1), (0, 1, 0)], ids=["always", "once"])
def test_it_continues_inside_a_pid_namespace(desk, elsewhere, around):
    for stage, (where, inside) in enumerate(zip((desk, elsewhere, desk), around, strict=True)):
        running = start_under(where, OWN_PIDS * inside, stages(3))
        if stage < 2:
            running.wait_for(f"stage {stage}")
            where.checkpoint("--stop")
            running.expect(85)
        desk.write(f"go-{stage}" if stage < 2 else "go")
    running.expect(0)
    desk.assert_continued(stages(3))


def test_a_user_namespace_is_refused_by_name_before_the_job_starts(desk):
    run = shlex.join(map(str, [REPRISE, "run", "--", "touch", "ran"]))
    ended = desk.shell(f"unshare --user --map-current-user {run}", check=False)
    assert ended.returncode == 125
    assert "CLONE_NEWUSER" in ended.stderr
    assert not (desk.folder / "ran").exists()


@pytest.mark.slow
def test_a_job_on_several_nodes_inside_pid_namespaces(own_site, new_desk):
    hosts = [own_site.add_host(name, own_network=True) for name in "ab"]
    group = Group(new_desk(hosts[0]))

    def start(hosts):
        group.parts = []
        for index, host in enumerate(hosts):
            command = [PYTHON, "ring.py", str(index), "2"]
            script = ["sh", "-c", f'exec "$@" >>out-{index}', "sh"]
            part = f"--part={index}/2"
            group.parts.append(
                start_under(group.desk.at(host), [*OWN_PIDS, *script], command, flags=[part])
            )
        return group

    for index in range(2):
        group.desk.write(f"out-{index}")
    start(hosts).advance().desk.checkpoint("--stop")
    group.expect(85)
    start(hosts[::-1]).advance(continued=True).finish()


@pytest.mark.slow
def test_a_tmp_that_slurm_removes_as_it_requeues_is_not_saved_empty():
    conf = "JobContainerType=job_container/tmpfs\nPrologFlags=Contain"
    files = {"job_container.conf": "AutoBasePath=true\nBasePath=/run/jobs\n"}
    with Cluster(REPRISE, slurm_conf=conf, files=files) as cluster:
        job = reprise_submit(cluster, f"echo kept >/tmp/note; {STAGES}; cp /tmp/note note")
        job.wait_for("stage 0").desk.reprise("checkpoint", job.id)
        job.desk.write("go-0")
        job.wait_for("stage 1").control("requeue", job.id)
        job.continued().finishes(restarts=1)
        assert job.read("note") == "kept\n"
        assert "Traceback" not in job.read("err")


def test_a_job_under_slurm_continues_in_its_new_cgroups():
    """No clock decides anything here, so it also runs on an emulated machine."""
    with Cluster(REPRISE) as cluster:
        desk = batch.new_desk(cluster)
        partition = batch.own_partition(cluster, desk, "n1")
        script = f"{STAGES}; cat /proc/self/cgroup >restored"
        job = reprise_submit(cluster, script, "--mem=900M", partition, desk=desk)
        job.wait_for("stage 0").send_next_to("n2")
        job.cancel("--batch", "--signal=TERM")
        job.continued().finishes(restarts=1)
        assert f"/job_{job.id}/step_batch/" in job.read("restored")
        assert job["BatchHost"] == "n2"

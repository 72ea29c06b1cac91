"""What researchers' scripts do, and what they do with them."""

import os
import shlex
import subprocess
from pathlib import Path

import pytest

from testbed import Cluster
from tests.desk import APPTAINER, OBSTACLE, PYTHON, REPRISE, stages
from tests.images import build_images
from tests.slurm.batch import STAGES, Batch, Stories, new_desk, own_partition, reprise_submit

pytestmark = [pytest.mark.slurm, pytest.mark.slow, pytest.mark.xdist_group("slurm-habits")]
story = Stories()


@pytest.fixture(scope="module")
def cluster(release):
    with Cluster(REPRISE, release=release, agent_config='heartbeat = "8s"') as cluster:
        yield cluster


def _moved(job):
    job.wait_for("stage 0").send_next_to("n2")
    job.run_out_of_time()
    return job.continued()


CAREFUL = f"""#!/usr/bin/env -S bash -e
#SBATCH --export=NONE --time=10 --open-mode=truncate
#REPRISE --max-requeues 1 --total-time=1h
set -Eeuo pipefail
trap 'echo "failed: $BASH_COMMAND" >>traps' ERR
trap 'echo "left $?" >>traps' EXIT
readonly SLURM_JOB_NAME
. /etc/profile
export PATH=/usr/bin:$PATH
pwd >began-in
cd "$SLURM_SUBMIT_DIR"
[[ $0 == "${{BASH_SOURCE[0]}}" ]]
srun {STAGES}
echo "$SLURMD_NODENAME $SLURM_JOB_NAME ${{SECRET-unset}}" >after
scontrol show job "$SLURM_JOB_ID" | awk -F= '/ Command=/ {{print $2}}' >>after
grep -q never /dev/null
"""


@story
def a_careful_script_with_a_clean_environment(cluster):
    desk = new_desk(cluster)
    desk.run(["mkdir", "work"])
    name, store = 'it\'s #1 "a\\b" & $x.sh', str(desk.folder / "store")
    script = desk.write(f"work/{name}", CAREFUL)
    desk.env |= {"SECRET": "set", "REPRISE_STORE": store}
    files = (f"--output={desk.folder}/out", f"--error={desk.folder}/err")
    options = (own_partition(cluster, desk, "n1"), f"--chdir={desk.folder}/work", *files)
    job = _moved(
        Batch(cluster, desk, desk.reprise("sbatch", "--parsable", *options, name).stdout.strip())
    )
    assert "of 1h" in desk.reprise("show", job.id).stdout
    assert desk.json("show", job.id)["store"] == store
    job.finishes(restarts=1, state="FAILED")
    assert job.read("work/began-in") == f"{desk.folder}/work\n"
    assert job.read("after") == f"n2 {name} unset\n{script}\n"
    assert job.read("traps") == "failed: grep -q never /dev/null\nleft 1\n"


@story
def containers_by_a_module_and_under_srun(cluster):
    desk, image = new_desk(cluster), build_images(cluster.login) / "image.sif"
    script = f"""PATH={APPTAINER.parent}:$PATH
    mkdir results
    srun apptainer -q exec --nv --bind results:/results {image} {STAGES}
    apptainer -q run --bind results:/results {image} -c \\
        'import os; print(os.environ["SLURMD_NODENAME"], file=open("/results/node", "w"))'
    """
    job = _moved(reprise_submit(cluster, script, own_partition(cluster, desk, "n1"), desk=desk))
    job.finishes(restarts=1)
    assert job.read("results/node") == "n2\n"


@story
def a_script_in_another_language(cluster):
    desk = new_desk(cluster)
    script = (
        f"#!{PYTHON} -u\n#SBATCH --time=10\nfrom subprocess import run\n"
        f"run({stages(3)})\nrun(['srun', '-o', 'node', 'printenv', 'SLURMD_NODENAME'])\n"
    )
    job = _moved(reprise_submit(cluster, script, own_partition(cluster, desk, "n1"), desk=desk))
    job.finishes(restarts=1)
    assert job.read("node") == "n2\n"


@story
def a_throttled_array_keeps_its_throttle(cluster):
    desks = [new_desk(cluster) for _ in range(3)]
    folders = shlex.join(str(desk.folder) for desk in desks)
    script = f"folders=({folders}); cd ${{folders[SLURM_ARRAY_TASK_ID]}}; {STAGES} >out"
    array = reprise_submit(cluster, script, "--array=0-2%1", "--time=10")
    tasks = [Batch(cluster, desk, f"{array.id}_{index}") for index, desk in enumerate(desks)]
    first, second, last = tasks
    first.until(lambda: "stage 0" in first.read("out"), "its start")
    first.run_out_of_time()
    first.restarted()
    second.until(lambda: "stage 0" in second.read("out"), "its turn")
    assert array.desk.json("show", first.id)["job_state"] == "PENDING"
    assert "2 jobs have the id" in array.desk.refused("show", array.id)
    for desk in desks[:2]:
        desk.write("go")
    last.until(lambda: "stage 0" in last.read("out"), "its turn")
    last.run_out_of_time()  # This one has the array's own id.
    last.restarted().desk.write("go")
    for task, restarts in zip(tasks, (1, 0, 1), strict=True):
        task.finishes(restarts)


@story
def a_script_that_would_requeue_itself_is_continued_instead(cluster):
    script = (
        "#SBATCH --time=10 --signal=B:USR1@600\n"
        "trap 'touch trapped; scontrol requeue $SLURM_JOB_ID; exit' USR1\n"
        f"{STAGES} &\nwait"
    )
    job = reprise_submit(cluster, script).wait_for("stage 0")
    job.has_run(45)  # Slurm looks every 30 s.
    job.run_out_of_time()
    job.continued().finishes(restarts=1)
    assert not (job.desk.folder / "trapped").exists()
    assert "--notify USR1" in job.desk.reprise("sbatch", "--test-only", "job.sh").stderr


UNSAVABLE = f"""
import os, signal, time
{OBSTACLE}
def save(number, _):
    time.sleep(1)
    print("saved on", signal.Signals(number).name, flush=True)
    number == signal.SIGTERM and os._exit(0)
signal.signal(signal.SIGTERM, save), signal.signal(signal.SIGUSR1, save)
print("up", flush=True)
time.sleep(600)
"""


@story
def tasks_that_cannot_be_saved_get_their_own_signals(cluster):
    desk = new_desk(cluster)
    desk.write("own.py", UNSAVABLE)
    script = "#SBATCH --time=10 --signal=USR1@300\nsrun -n2 -O /usr/bin/python3 own.py\ntouch next"
    job = reprise_submit(cluster, script, desk=desk).wait_for("up", times=2)
    job.wait_for("cannot be checkpointed as it is", "err")
    assert "saved" not in job.read("out")
    job.run_out_of_time(290)
    job.wait_for("saved on SIGUSR1", times=2).cancel("--batch", "--signal=TERM")
    job.ends("FAILED|CANCELLED", restarts=0)
    assert job.read("out").count("saved on SIGTERM") == 2
    assert not (desk.folder / "next").exists()


@story
def a_script_that_cannot_be_saved_may_requeue_itself(cluster):
    desk = new_desk(cluster)
    desk.write("own.py", UNSAVABLE)
    script = (
        "#SBATCH --time=10 --signal=B:USR1@300\n"
        '[ -z "$SLURM_RESTART_COUNT" ] || exec echo again\n'
        "trap 'scontrol requeue $SLURM_JOB_ID; exit' USR1\n"
        "/usr/bin/python3 own.py &\nwait"
    )
    job = reprise_submit(cluster, script, desk=desk).wait_for("up")
    job.run_out_of_time(290)
    job.ends(restarts=1)
    assert job.read("out").endswith("again\n")


@story
def a_step_of_slurms_own_srun_is_never_saved_as_done(cluster):
    script = (
        "#SBATCH --time=10\n"
        """/usr/bin/srun sh -c 'echo up; until [ -e go ]; do sleep 1; done; echo done'\n"""
        "until [ -e go ]; do sleep 1; done"
    )
    job = reprise_submit(cluster, script).wait_for("up")
    job.wait_for("is Slurm's own", "err").control("requeue", job.id)
    job.restarted()
    job.desk.write("go")
    job.ends(restarts=1)
    assert job.read("out").endswith("up\ndone\n")
    assert "continuing" not in job.read("err")


@story
def a_name_is_kept_from_a_second_copy_and_an_edited_script(cluster):
    desk = new_desk(cluster)

    def refusal(script, node):
        options = ("--name", desk.name, f"--nodelist={node}", "--output=/dev/null", "--error=why")
        second = reprise_submit(cluster, script, *options, desk=desk)
        assert second.ends("FAILED")["ExitCode"] == "125:0"
        return second.read("why")

    job = reprise_submit(cluster, STAGES, "--name", desk.name, "--nodelist=n1", desk=desk)
    job.wait_for("stage 0")
    edited = f"{STAGES}\necho more"
    for script, node in ((STAGES, "n1"), (edited, "n1"), (STAGES, "n2")):
        assert f"as job {job.id}" in refusal(script, node)
    assert desk.json("checkpoint", job.id, "--stop")["name"] == desk.name
    job.ends("FAILED", 0)
    said = refusal(edited, "n1")
    assert "job.sh, but that script has changed since" in said
    assert "/tmp/" not in said
    assert desk.json("verify", job.id)["ok"]
    reprise_submit(cluster, STAGES, "--name", desk.name, desk=desk).finishes(restarts=0)


@story
def options_that_sound_like_reprises_are_slurms(cluster):
    job = reprise_submit(cluster, "true", "--exclude", "n1")
    assert (job.ends()["NodeList"], job["ExcNodeList"], job["JobName"]) == ("n2", "n1", "job.sh")
    job.desk.reprise("rm", job.id)
    assert not job.listed()


@story
def trouble_is_told_at_submission(cluster):
    desk = new_desk(cluster)
    assert "may not write in /etc" in desk.refused("sbatch", "--store=/etc/mine", "--wrap=true")
    assert "not listed" in desk.refused("sbatch", "--store=s3://unlisted", "--wrap=true")
    for wide in ("--ntasks=40", "--gpus=3"):
        refused = desk.reprise("sbatch", wide, "--wrap=true", check=False)
        assert refused.returncode
        assert "say how many with --nodes" in refused.stderr


@story
def a_wait_that_is_ended_leaves_nothing_behind(cluster):
    desk = new_desk(cluster)
    desk.run(["mkdir", "tmp"])
    argv = [REPRISE, "sbatch", "--parsable", "--wait", "--hold", "--wrap=true"]
    options = {"cwd": desk.folder, "env": {"TMPDIR": f"{desk.folder}/tmp"}}
    with cluster.login.popen(argv, user=desk.user, stdout=subprocess.PIPE, **options) as waiting:
        job = Batch(cluster, desk, waiting.stdout.readline().strip())
        assert not os.listdir(desk.folder / "tmp")
        (sbatch,) = Path(f"/proc/{waiting.pid}/task/{waiting.pid}/children").read_text().split()
        waiting.terminate()
        assert waiting.wait() == 143
    assert not Path("/proc", sbatch).exists()
    job.cancel()


test_story = story.test()

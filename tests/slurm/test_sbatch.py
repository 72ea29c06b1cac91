"""Unmodified scripts under `reprise sbatch`."""

import shlex

import pytest

from testbed import Cluster
from tests.desk import REPRISE, stages
from tests.slurm.batch import (
    STAGES,
    Batch,
    Stories,
    new_desk,
    own_partition,
    reprise_submit,
    submit,
)

pytestmark = [pytest.mark.slurm, pytest.mark.xdist_group("slurm-sbatch")]
story = Stories()


@pytest.fixture(scope="module")
def cluster(release):
    with Cluster(REPRISE, release=release) as cluster:
        yield cluster


WHOLE = f"""#!/bin/bash -l
# A comment, and an empty line.

#SBATCH --time=10 --gres=gpu:1
#SBATCH --job-name="two words"
set -euo pipefail
echo began >>beginnings
module load thing
export SLURM_NODELIST=mine
where() {{ echo "$1 $SLURMD_NODENAME ${{SLURM_RESTART_COUNT-0}} $CUDA_VISIBLE_DEVICES" >>places; }}
main() {{
    for word in "$@"; do
        where "$word"
        [ -e starts ] || env -u CUDA_VISIBLE_DEVICES {STAGES}
    done
}}
main "$@"
mkdir made && cd "$_" && cd ..
false | true || echo "${{PIPESTATUS[*]}} $LINENO $THING $SLURM_NODELIST" >rest
srun sh -c 'echo $SLURMD_NODENAME $CUDA_VISIBLE_DEVICES' >>rest
printenv CUDA_VISIBLE_DEVICES >>rest
exit 3
"""


@story
def a_whole_script_moves_and_sees_its_new_allocation(cluster):
    desk = new_desk(cluster)
    desk.env["BASH_FUNC_module%%"] = '() { export THING="$2"; }'
    neighbour = cluster.sbatch("sleep infinity", "--gres=gpu:1", "--nodelist=n2", user="bob")
    cluster.wait_for_state(neighbour, "RUNNING")
    arguments = ["it's $HOME", "--name"]
    partition = own_partition(cluster, desk, "n1")
    job = reprise_submit(cluster, WHOLE, partition, desk=desk, arguments=arguments)
    desk.write("job.sh", "edited after submission")
    after = submit(cluster, "true", f"--dependency=afterany:{job.id}")
    job.wait_for("stage 0").send_next_to("n2")
    job.run_out_of_time()
    job.continued()

    (listed,) = job.listed()
    assert (listed["job_id"], listed["job_state"], listed["slices"]) == (job.id, "RUNNING", 2)
    assert 0 <= listed["seconds_at_risk"] <= listed["seconds_used"]
    assert f"{job.id} RUNNING" in desk.reprise("ls").stdout
    shown = desk.reprise("show", job.id).stdout
    assert f"slurm {job.id} RUNNING" in shown
    assert f"  {shlex.join(['job.sh', *arguments])}\n" in shown
    assert f"slice 1 is over; asking slurm to requeue job {job.id}." in job.read("err")
    assert after["JobState"] == "PENDING"

    desk.write("go")
    fields = job.ends("FAILED", 1)
    assert (fields["ExitCode"], fields["JobName"]) == ("3:0", "two words")
    desk.assert_continued(stages(3))
    assert job.read("beginnings") == "began\n"
    assert job.read("places") == "it's $HOME n1 0 0\n--name n2 1 1\n"
    assert job.read("rest") == "1 0 19 thing mine\nn2 1\n1\n"
    after.ends()

    job.control("requeue", job.id)
    assert job.restarted(2).ends("FAILED")["ExitCode"] == "3:0"
    desk.assert_continued(stages(3))


@story
def wrap_stdin_and_patterns_work_as_with_sbatch(cluster):
    desk = new_desk(cluster)
    line = r"echo $SLURM_JOB_NAME 'a\tb'; reprise run echo nested"
    said = desk.reprise("sbatch", "--wrap", line, "-Wo", "wrap-%j", "--grace", "9s").stdout
    assert (
        desk.read(f"wrap-{said.removeprefix('Submitted batch job ').strip()}")
        == "wrap a\tb\nnested\n"
    )
    script = "#!/usr/bin/env python3\n#SBATCH -o %x.out\nimport sys; print(1); sys.exit(4)"
    desk.write("sbatch.out", "from an earlier job")
    assert desk.reprise("sbatch", "--wait", input=script, check=False).returncode == 4
    assert desk.read("sbatch.out") == "1\n"
    refused = desk.reprise("sbatch", "--time=soon", "--wrap=true", check=False)
    assert refused.returncode
    assert "sbatch: error" in refused.stderr


@story
def array_tasks_have_their_own_checkpoints(cluster):
    desks = [new_desk(cluster), new_desk(cluster)]
    folders = shlex.join(str(desk.folder) for desk in desks)
    script = f"folders=({folders}); cd ${{folders[SLURM_ARRAY_TASK_ID]}}; {STAGES} >out"
    name = desks[0].name
    options = ("--array=0-1", "--time=10", "--name", name, "--output=%A_%a", "--error=%A_%a")
    array = reprise_submit(cluster, script, *options)
    tasks = [Batch(cluster, desk, f"{array.id}_{index}") for index, desk in enumerate(desks)]
    for task in tasks:
        task.until(lambda task=task: "stage 0" in task.read("out"), "its start")
    assert {f"{name}_0", f"{name}_1"} <= {job["name"] for job in array.desk.json("ls")["jobs"]}
    desks[0].write("go-0")
    tasks[0].until(lambda: "stage 1" in tasks[0].read("out"), "its next stage")
    tasks[0].run_out_of_time()
    tasks[0].restarted()
    desks[0].write("go")
    array.wait_for("continuing", tasks[0].id)
    tasks[1].finishes(restarts=0)
    tasks[0].finishes(restarts=1)


PACKED = """#!/bin/sh
#SBATCH --ntasks=2 --time=10
srun --label sh -c 'echo $SLURM_PROCID of $SLURM_NTASKS' | sort
for task in a b c; do
    srun -n1 --exclusive -o $task.out sh hold.sh $task &
done
wait
echo $SLURMD_NODENAME
srun -n2 sh -c 'exit $((SLURM_PROCID + 4))'
"""
HOLD = """echo $1 >>running; echo $SLURMD_NODENAME >>nodes; echo before
until [ -e go ]; do sleep 0.2; done; echo after"""


def _packed(cluster, script):
    desk = new_desk(cluster)
    desk.write("hold.sh", HOLD)
    job = reprise_submit(cluster, script, own_partition(cluster, desk, "n1"), desk=desk)
    job.until(lambda: job.read("nodes") == "n1\nn1\n", "two tasks")
    job.send_next_to("n2")
    job.run_out_of_time()
    job.continued()
    assert len(job.read("running").split()) == 2  # The third waits for a CPU.
    desk.write("go")
    return job


@story
def concurrent_srun_steps_are_checkpointed_with_the_script(cluster):
    job = _packed(cluster, PACKED)
    assert job.ends("FAILED", 1)["ExitCode"] == "5:0"
    assert job.read("out") == "0: 0 of 2\n1: 1 of 2\nn2\n"
    assert sorted(job.read("running").split()) == ["a", "b", "c"]
    assert job.read("nodes") == "n1\nn1\nn2\n"
    assert {job.read(f"{task}.out") for task in "abc"} == {"before\nafter\n"}


@story
def gnu_parallel_is_checkpointed_with_the_script(cluster):
    script = "#SBATCH -n2 -t10\nparallel -k -j2 srun -n1 sh hold.sh ::: a b c"
    job = _packed(cluster, script)
    job.ends(restarts=1)
    assert sorted(job.read("running").split()) == ["a", "b", "c"]
    assert job.read("nodes") == "n1\nn1\nn2\n"
    assert job.read("out") == "before\nafter\n" * 3


@story
def ranks_under_slurms_own_srun_all_save_before_the_requeue(cluster):
    desks = [new_desk(cluster), new_desk(cluster)]
    folders = shlex.join(str(desk.folder) for desk in desks)
    desk = new_desk(cluster)
    # Rank 1 would not stop by itself until long after rank 0 has.
    desk.write(
        "rank.sh",
        f"folders=({folders}); graces=(30s 1s); cd ${{folders[SLURM_PROCID]}}\n"
        f"exec reprise run --grace ${{graces[SLURM_PROCID]}} -- {STAGES} >>out 2>>err",
    )
    job = submit(cluster, "srun bash rank.sh", "-N2", "-n2", "--time=10", desk=desk)
    ranks = [Batch(cluster, each, job.id) for each in desks]
    for rank in ranks:
        rank.wait_for("stage 0")
    job.run_out_of_time(60)
    job.restarted()
    for each in desks:
        each.write("go")
    for rank in ranks:
        rank.finishes(restarts=1)


@story
def a_notified_script_on_two_nodes_saves_itself(cluster):
    script = "trap 'echo left' EXIT\nsrun python3 saver.py\necho evaluated"
    job = reprise_submit(cluster, script, "--notify", "USR1", "-N2", "--time=10")
    job.wait_for("from 0", times=2)
    assert "--notify" in job.desk.refused("checkpoint", job.name)
    job.run_out_of_time()
    job.restarted()
    job.desk.write("go")
    job.ends(restarts=1)
    expected = ["from 0"] * 2 + ["saved"] * 2 + ["from 1"] * 2 + ["evaluated", "left"]
    assert job.read("out").splitlines() == expected


@story
def one_that_requeues_itself_is_requeued_once(cluster):
    job = reprise_submit(cluster, "python3 saver.py requeue", "--notify=SIGUSR1", "--time=10")
    job.wait_for("from 0").run_out_of_time()
    job.restarted()
    job.wait_for("from 1").desk.write("go")
    job.ends(restarts=1)


test_story = story.test()

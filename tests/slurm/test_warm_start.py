"""`--from`: many jobs from one checkpoint."""

import json
import subprocess
from pathlib import Path

import pytest

from testbed import Cluster
from tests.desk import PYTHON, REPRISE, WORKLOADS
from tests.slurm.batch import TOOLS, Batch, new_desk, submit

pytestmark = [pytest.mark.slurm, pytest.mark.timeout(900), pytest.mark.xdist_group("slurm-warm")]
EXAMPLE = Path(__file__).parents[2] / "examples/warm-start"


@pytest.fixture(scope="module")
def cluster():
    with Cluster(REPRISE) as cluster:
        yield cluster


def test_copies_have_their_own_input_output_and_history(cluster):
    desk = new_desk(cluster)
    assert "no checkpoint" in desk.refused("run", "--from", desk.name)
    warm = desk.start([PYTHON, "squarer.py"], stdin=subprocess.PIPE).wait_to_say("ready")
    desk.checkpoint("--stop")
    warm.expect(85)
    assert "another command" in desk.refused("run", "--from", desk.name, "true")
    assert desk.reprise("run", "--from", desk.name, input="3 -\n").stdout == "9\n"

    # Far more than a pipe holds, so that the checkpoint finds the file half read.
    lists = {"a": range(40_000), "b": range(-9, 0)}
    jobs = {}
    for name, numbers in lists.items():
        desk.write(name, "".join(f"{n} {'go' if n in (10_000, -5) else '-'}\n" for n in numbers))
        script = f"reprise run --from {desk.name} <{name} >{name}.out"
        jobs[name] = submit(cluster, script, "--time=10", f"--error={name}.err", desk=desk)
    jobs["a"].wait_for(f"\n{9_999**2}\n", "a.out").run_out_of_time()
    jobs["b"].wait_for("36\n", "b.out")
    desk.reprise("rm", desk.name)
    jobs["a"].restarted()
    desk.write("go")
    for name, numbers in lists.items():
        jobs[name].ends(restarts=int(name == "a"))
        assert desk.read(f"{name}.out").split() == [str(n * n) for n in numbers]
    assert desk.read("starts") == "x"


@pytest.mark.slow
def test_the_example_survives_a_limit_with_a_real_model(cluster):
    desk = new_desk(cluster)
    for path in EXAMPLE.glob("*.[ps][yh]"):
        desk.write(path.name, path.read_text())
    desk.env["PATH"] = f"{WORKLOADS}/bin:{cluster.login.search_path}"
    prompts = [f"Task number {number} is" for number in range(200)]
    desk.write("tasks", "".join(f"{prompt}\n" for prompt in prompts))
    model = str(TOOLS / "example/model")

    def sbatch(*words):
        options = ("--parsable", "--output=out", "--error=err")
        return Batch(cluster, desk, desk.run(["sbatch", *options, *words]).stdout.strip())

    sbatch("warm.sh", model).ends()
    job = sbatch("tasks.sh", "tasks", "results").wait_for(prompts[0], "results")
    job.run_out_of_time(0)
    job.restarted().ends(restarts=1)
    lines = desk.read("results").splitlines(True)
    assert [json.loads(line)["prompt"] for line in lines] == prompts
    assert "ready" not in desk.read("err")
    cold = desk.run(["python", "worker.py", model], input="\n".join(prompts[-3:]), timeout=600)
    assert cold.stdout == "".join(lines[-3:])

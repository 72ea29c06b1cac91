"""Apptainer in a job, and a job in Apptainer."""

import shutil
from pathlib import Path

import pytest

import reprise_cli
from reprise_agent.criu.install.locate import MACHINE_PREFIX
from testbed import wait_until
from tests.desk import APPTAINER, PATIENCE, PRODUCT, REPRISE, Running, stages
from tests.images import ENV

pytestmark = [pytest.mark.corpus, pytest.mark.slow]

JOB = """
    import multiprocessing, socket
    def facts():
        status = dict(line.split(":", 1) for line in open("/proc/self/status"))
        rights = [status[name].strip() for name in ("CapEff", "CapPrm", "CapAmb", "NoNewPrivs")]
        return os.getuid(), rights, os.getcwd() == HOME, os.path.exists("/usr/bin/ls")
    print(sorted(name for name in os.environ if "REPRISE" in name or name == "LD_PRELOAD"))
    print(os.environ["GREETING"], os.environ["APPTAINER_COMMAND"], facts())
    pool, log = multiprocessing.Pool(1), open("/data/log", "a", buffering=1)
    with open("/tmp/scratch", "w") as scratch: scratch.write("kept")
    (server := socket.socket(socket.AF_UNIX)).bind("/tmp/socket"); server.listen()
    for number in range(4):
        log.write(f"{number}\\n")
        with open("/data/closed", "a") as closed: closed.write(str(number))
        with open("/data/draft", "w") as draft: draft.write(str(number))
        os.replace("/data/draft", f"/data/../data/state-{number % 2}")
        pause(number)
    import decimal  # It is loaded from the new container.
    socket.socket(socket.AF_UNIX).connect("/tmp/socket"), os.unlink("/tmp/socket")
    print(pool.map(abs, [-1]), open("/tmp/scratch").read(), facts())
    print({name: open(f"/data/{name}").read() for name in sorted(os.listdir("/data"))})
"""
RIGHTS = f"({{}}, {['0' * 16] * 3 + ['1']}, True, False)"


def mounts_left(host):
    return host.run(["grep", "/containers/", "/proc/self/mountinfo"], check=False).stdout


@pytest.mark.parametrize(
    ("verb", "options"),
    [("exec", "--nv"), ("run", "--containall --bind $PWD --pwd $PWD"), ("exec", "--unsquash")],
    ids=["exec", "run-contained", "unpacked"],
)
def test_a_container_continues_after_stops_and_a_crash(desk, hosts, images, verb, options):
    python = ["python3"] * (verb == "exec") + desk.script(JOB)[1:]
    line = f"apptainer -q {verb} {options} -B data:/data --env GREETING=hi {images}/image.sif"
    job = [
        "bash",
        "-eo",
        "pipefail",
        "-c",
        f"mkdir data; {line} {' '.join(python)} | cat; {line} nothing || echo $?",
    ]
    first = desk.at(next(hosts))
    first.reach(first.start(job, env=ENV), 0).evict()
    assert mounts_left(first.host) == ""

    second = desk.at(next(hosts))
    running = second.reach(second.start(job, env=ENV), 1)
    assert "Found nothing" in second.reprise("doctor", desk.name).stdout
    second.checkpoint()
    drilled = second.reprise("drill", "--stored", desk.name, check=False)
    assert drilled.returncode == 0, drilled.stdout
    second.crash(second.reach(running, 3))

    third = desk.at(next(hosts))
    desk.write("go")
    third.start(job, env=ENV).expect(0)
    facts = RIGHTS.format(desk.folder.stat().st_uid)
    assert desk.read("out").splitlines() == [
        *("[]", f"hi {verb} {facts}", f"[1] kept {facts}"),
        str({"closed": "0123", "log": "0\n1\n2\n3\n", "state-0": "2", "state-1": "3"}),
        "255" if verb == "exec" else "2",
    ]
    assert desk.read("starts") == "x"
    left = ["find", "/tmp", "-maxdepth", "1", "-name", ".reprise-*"]
    wait_until(lambda: not third.host.run(left).stdout, PATIENCE, "the unpacked image to go")


def test_only_its_user_can_reach_a_container_and_a_changed_image_is_refused(desk, hosts, images):
    image = shutil.copy(images / "image.sif", desk.folder)
    job = [APPTAINER, "-q", "exec", image, *desk.script("pause(0)")]
    desk.env = ENV
    running = desk.reach(desk.start(job), 0)
    root = mounts_left(desk.host).split()[4]
    assert desk.run(["test", "-e", f"{root}/usr"], check=False).returncode == 0
    assert desk.host.run(["test", "-e", f"{root}/usr"], user="bob", check=False).returncode == 1
    running.evict()
    with open(image, "ab") as file:
        file.write(bytes(4096))
    assert "the image has changed" in desk.start(job, "--continue").expect(125).said
    shutil.copy(images / "image.sif", image)
    desk.finish(job)
    assert desk.read("starts") == "x"


def test_its_files_of_variables_may_be_pipes_or_go_away(desk, hosts, images):
    python = " ".join(desk.script("pause(0); print(os.environ['A'], os.environ['B'])"))
    desk.write("a.env", "A=one")
    files = "--env-file a.env --env-file <(echo B=two)"
    job = ["bash", "-c", f"apptainer -q exec {files} {images}/image.sif {python}"]
    desk.env = ENV
    running = desk.reach(desk.start(job), 0)
    (desk.folder / "a.env").unlink()
    running.evict()
    desk.at(next(hosts)).finish(job, "--continue")
    assert (desk.read("out"), desk.read("starts")) == ("one two\n", "x")


def test_a_container_that_cannot_be_made_again_runs_and_is_named_at_once(desk, images):
    job = [APPTAINER, "exec", "--writable-tmpfs", images / "image.sif", *stages(1)]
    running = desk.start(job, env=ENV).wait_to_say("Leave out --writable").wait_for("stage 0")
    assert "container" in desk.refused("checkpoint", desk.name)
    desk.write("go")
    running.expect(0)


@pytest.mark.parametrize("image", [["image"], ["--unsquash", "image.sif"]], ids=["sandbox", "sif"])
def test_a_job_inside_a_container_survives(desk, hosts, images, image):
    """The container does not see the site's configuration, so the user's own agent serves it."""
    job = stages(3)
    checkout = Path(reprise_cli.__file__).parents[2]
    ours = {checkout if PRODUCT.is_relative_to(checkout) else PRODUCT, MACHINE_PREFIX}
    # Without root, CRIU cannot identify a mapped file on the overlay that is otherwise the root.
    command = [APPTAINER, "exec", "--underlay", *(f"--bind={folder}" for folder in sorted(ours))]
    command += [*image[:-1], images / image[-1], REPRISE, "run", "--name", desk.name, "--", *job]

    def start():
        host = next(hosts)
        out, err = desk.folder / "out", desk.write(f"err-{len(desk.started)}")
        with out.open("a") as stdout, err.open("a") as stderr:
            streams = {"stdout": stdout, "stderr": stderr}
            process = host.popen(command, user=desk.user, cwd=desk.folder, env=ENV, **streams)
        desk.started.append(process)
        return Running(process, out, err, host)

    desk.write("out")
    for stage in range(3):
        start().wait_for(f"stage {stage}").evict()
        desk.write(f"go-{stage}")
    start().expect(0)
    desk.assert_continued(job)

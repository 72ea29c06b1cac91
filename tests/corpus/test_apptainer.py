"""A container inside a job cannot be saved, but a job inside a container can."""

import os
from pathlib import Path

import pytest

import reprise_cli
from reprise_agent.criu.install.locate import MACHINE_PREFIX
from tests.desk import PRODUCT, REPRISE, Desk, Running, stages

pytestmark = [pytest.mark.corpus, pytest.mark.slow]

APPTAINER = Path(os.environ.get("TESTBED_TOOLS", "/opt/reprise-test"), "apptainer/bin/apptainer")
ENV = {"PATH": f"{APPTAINER.parent}:/usr/bin:/bin"}

# This machine's Python and the libraries that wheels count on, since there is no registry.
_BUILD = r"""
mkdir -p image/{etc,tmp,var/tmp,usr/{bin,lib,lib64}}
ln -s usr/{bin,lib,lib64} image
touch image/etc/{passwd,group}
python=$(realpath /usr/bin/python3)
cp -r /usr/lib/${python##*/} image/usr/lib
ln -s $python image/usr/bin/python3
files=$(ls /usr/bin/sh $python /usr/lib/*/lib{stdc++.so.6,pthread.so.0,dl.so.2,rt.so.1})
for file in $files $(ldd $files /usr/lib/python3*/lib-dynload/*.so | grep -o '\s/\S*' | sort -u); do
    install -D $file image$file
done
apptainer build --mksquashfs-args=-noD image.sif image
"""


@pytest.fixture(scope="module")
def images(site):
    """A folder with `image`, a sandbox, and `image.sif`."""
    desk = Desk.new(site.hosts["a"], "alice")
    desk.run(["bash", "-ec", _BUILD], ENV)
    return desk.folder


def test_a_container_inside_a_job_is_named_at_launch(desk, images):
    job = [APPTAINER, "exec", images / "image", *stages(1)]
    running = desk.start(job, env=ENV).wait_to_say("cannot be checkpointed as it is")
    running.wait_for("stage 0").wait_to_say("container")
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

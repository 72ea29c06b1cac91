"""One site for all tests. With TESTBED_SITE_KEEP, its folder with the consoles is left behind."""

import os

import pytest

from testbed.vm import Hardware, VirtualSite
from tests.site.job import Job
from tests.slurm.batch import TOOLS

IMAGES = TOOLS / "site"


@pytest.fixture(scope="package")
def installed():
    assert (IMAGES / "installed").exists(), "make site-tools"
    with VirtualSite.started(IMAGES, keep=bool(os.environ.get("TESTBED_SITE_KEEP"))) as site:
        yield site


@pytest.fixture
def vms(installed):
    """With two nodes that are alike, and take jobs."""
    for node in installed.nodes:
        installed.boot(node, Hardware())
    return installed


@pytest.fixture
def new_job(installed, request):
    failures, made = request.session.testsfailed, []

    def make(program, *arguments):
        made.append(Job(installed, program, arguments))
        return made[-1]

    yield make
    if request.session.testsfailed > failures:
        for guest in (node for node in installed.nodes if node.is_on):
            print(guest.run("journalctl -n 40 -u reprise-agent; tail /var/log/slurm/*").stdout)
        print(*(job.describe() for job in made))
    installed.head.run("scancel --user=alice")

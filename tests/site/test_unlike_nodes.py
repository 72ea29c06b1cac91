"""Two processors and two kernels: each refusal comes in time, and each is needed."""

import contextlib

import pytest

from testbed.vm import Hardware
from tests.site.job import MARKS

pytestmark = MARKS

RICHER = Hardware(cpu="Broadwell-noTSX,+mpx,+pku")
"""It has ADX, and more registers to save."""
NEWER = Hardware(kernel="backports")


@contextlib.contextmanager
def without_rules(node):
    hook = "$(echo /opt/reprise/venv/lib/*/site-packages)/no-rules.pth"
    restart = "systemctl restart reprise-agent"  # It keeps a worker loaded.
    node.run(f"echo 'import reprise_agent.compat.rules as r; r.RULES = ()' >{hook}; {restart}")
    try:
        yield
    finally:
        node.run(f"rm {hook}; {restart}")


def unlike(site, hardware):
    site.boot(site.nodes[0], Hardware())
    site.boot(site.nodes[1], hardware)
    return site.nodes


def stop(job, node, pause):
    assert job.reach(pause) is node
    job.checkpoint(node, "--stop")
    assert job.ends() == "85"


def refused_and_rightly(job, origin, target, rule):
    """Returns how it ends when it is restored there all the same."""
    stop(job.start(origin), origin, 0)
    assert job.start(target).ends() == "125"
    assert f"{rule}: " in job.read("err")
    job.write("go")
    with without_rules(target):
        status = job.start(target).ends()
    assert "continuing" in job.read("err")
    return status


def test_a_poorer_processor(installed, new_job):
    plain, richer = unlike(installed, RICHER)
    job = new_job("chooser.py", "instructions")
    assert refused_and_rightly(job, richer, plain, "cpu-features") == "132"  # SIGILL
    assert "lacks adx" in job.read("err")


def test_a_processor_with_more_registers(installed, new_job):
    plain, richer = unlike(installed, RICHER)
    job = new_job("chooser.py", "registers")
    assert refused_and_rightly(job, plain, richer, "xsave-size") == "139"  # SIGSEGV


def test_a_portable_start_moves_both_ways(installed, new_job):
    plain, richer = unlike(installed, RICHER)
    job = new_job("chooser.py", "instructions", "registers", "matrices")
    for pause, node in enumerate((richer, plain)):
        stop(job.start(node, "--portable"), node, pause)
    job.start(richer, "--portable").finishes()


@pytest.mark.parametrize("direction", ["to the newer", "to the older"])
def test_two_kernels(installed, new_job, direction):
    older, newer = unlike(installed, NEWER)
    job = new_job("chooser.py", "system_calls")
    if direction == "to the newer":
        stop(job.start(older), older, 0)
        job.start(newer).finishes()
    else:
        assert refused_and_rightly(job, newer, older, "kernel") == "1"
        assert "Function not implemented" in job.read("err")

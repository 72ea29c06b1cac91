"""Running tests/programs/hoarder.py."""

from tests.desk import PYTHON


def hoarder(megabytes):
    return [PYTHON, "hoarder.py", str(megabytes)]


def assert_continues(desk, job, *flags):
    desk.finish(job, *flags)
    assert (desk.read("out"), desk.read("starts")) == ("ready\nintact\n", "x")

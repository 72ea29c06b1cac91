"""The README's test command, on a machine that has only cgroup v2 and no conda."""

import shlex

import pytest

from testbed.vm import Guest, Hardware
from testbed.vm.site import isolated_host
from tests.site.conftest import IMAGES
from tests.site.job import MARKS

pytestmark = MARKS

CASES = {
    "hosts": ["tests/platforms/test_allocations.py::test_open_files_of_its_cgroup_follow_it"],
    "memory": ["tests/gpu/test_host_memory.py"],
    "slurm": ["tests/slurm/test_last_line.py", "-k", "cgroups and system"],
}


@pytest.fixture(scope="module")
def workstation():
    assert (IMAGES / "workstation.img").exists(), "make site-tools"
    with isolated_host() as (host, folder):
        hardware = Hardware(cores=2, megabytes=6144)
        guest = Guest("workstation", 10, host, folder, [IMAGES / "workstation.img"], hardware)
        guest.power_on()
        guest.wait_until_up()
        assert guest.run("findmnt -n -t cgroup,cgroup2 -o FSTYPE").stdout == "cgroup2\n"
        assert guest.run("command -v micromamba conda mamba", check=False).stdout == ""
        yield guest


@pytest.mark.parametrize("area", CASES)
def test_the_core_cases_pass(workstation, area):
    arguments = shlex.quote("ARGS=" + shlex.join(["-n0", *CASES[area]]))
    # The tools are on its disk already, and it has no network.
    ended = workstation.run(f"make -C reprise -o test-tools test {arguments}", timeout=1700)
    assert " passed" in ended.stdout
    assert " skipped" not in ended.stdout

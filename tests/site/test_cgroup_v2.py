"""The README's test command, on a machine that has only cgroup v2 and no conda."""

import pytest

from testbed.vm import Guest, Hardware
from testbed.vm.site import isolated_host
from tests.site.conftest import IMAGES
from tests.site.job import MARKS

pytestmark = MARKS

ALLOCATIONS = "tests/platforms/test_allocations.py"
CASES = {
    "slurm": f"{ALLOCATIONS}::test_a_job_under_slurm_continues_in_its_new_cgroups",
    "hosts": f"{ALLOCATIONS}::test_open_files_of_its_cgroup_follow_it",
    "memory": "tests/gpu/test_host_memory.py",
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
    # The tools are on its disk already, and it has no network.
    command = f"make -C reprise -o test-tools test ARGS='-n0 --timeout=0 {CASES[area]}'"
    ended = workstation.run(f"TESTBED_SLOWDOWN=6 {command}", timeout=2400)
    assert " passed" in ended.stdout
    assert " skipped" not in ended.stdout

import os
import sys
from pathlib import Path

import pytest

from testbed import Cluster
from tests.slurm.batch import TOOLS


@pytest.fixture(scope="session")
def product_python():
    """An interpreter with Reprise installed that ordinary users can run."""
    return Path(os.environ.get("TESTBED_PRODUCT", sys.prefix)) / "bin/python"


@pytest.fixture(scope="session")
def bare_cluster():
    """Slurm without agents, shared by tests that disturb no job but their own."""
    with Cluster() as cluster:
        yield cluster


@pytest.fixture(scope="module", params=["system", pytest.param("current", marks=pytest.mark.slow)])
def release(request):
    """For `Cluster`: the system's Slurm, and a current one."""
    if request.param == "system":
        return None
    assert (TOOLS / "slurm/ready").exists(), "make slow-slurm-tools"
    return TOOLS / "slurm"

"""Which PMIx library the stand-in takes."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.mpi

LOAD = """import sys
from reprise_shim.slurm.mpi import libpmix
print(libpmix.load("true", {"LD_LIBRARY_PATH": sys.argv[1]}).whose())"""


def test_the_jobs_own_with_what_it_needs_from_other_folders(tmp_path):
    def build(folder, name, source, *options):
        (tmp_path / folder).mkdir()
        argv = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{name}", "-o", f"{folder}/{name}"]
        subprocess.run([*argv, *options, "-xc", "-"], input=source, cwd=tmp_path, check=True)

    build("event", "libneed.so", b"int need(void) { return 42; }")
    source = b"int need(void); int whose(void) { return need(); }"
    build("pmix", "libpmix.so.2", source, "-Wl,--no-as-needed", "event/libneed.so")
    folders = ":".join(str(tmp_path / each) for each in ("missing", "pmix", "event"))
    assert subprocess.check_output([sys.executable, "-c", LOAD, folders]) == b"42\n"

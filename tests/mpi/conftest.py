import subprocess

import pytest

from tests.mpi.libraries import LIBRARIES, PROGRAMS


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("built")
    for library in LIBRARIES:
        library.build(folder)
    subprocess.run(["gcc", PROGRAMS / "pmi2.c", "-o", folder / "pmi2", "-lpmi2"], check=True)
    return folder

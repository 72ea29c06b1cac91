import pytest

from tests.mpi.libraries import LIBRARIES


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("built")
    for library in LIBRARIES:
        library.build(folder)
    return folder

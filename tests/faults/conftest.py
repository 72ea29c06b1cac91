import pytest

from tests.faults import kit as kits


@pytest.fixture(scope="session")
def kit():
    with kits.built() as kit:
        yield kit

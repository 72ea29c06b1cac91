import pytest


@pytest.fixture
def bob(desk, new_desk):
    """Another user of the same node."""
    return new_desk(desk.host, "bob")

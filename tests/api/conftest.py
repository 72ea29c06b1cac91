import contextlib

import pytest

from tests.api.centre import Centre


@pytest.fixture(scope="session")
def centre():
    """Its tests leave it as they found it, and run in one process."""
    with contextlib.ExitStack() as stack:
        yield Centre(stack)


@pytest.fixture
def new_centre():
    with contextlib.ExitStack() as stack:
        yield lambda *args, **options: Centre(stack, *args, **options)


@pytest.fixture
def node(centre):
    with centre.client() as node:
        yield node


@pytest.fixture
def desk(centre, new_desk):
    return new_desk(centre.a)

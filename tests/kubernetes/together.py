"""Running a module's tests side by side, since each spends most of its time waiting for pods."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.kubernetes.conftest import VALUES
from tests.kubernetes.space import Space

_AT_ONCE = 5


def together(level="restricted"):
    """For a test that takes a `space` with that Pod Security level, and disturbs no node."""

    def decorate(scenario):
        def test(outcomes):
            outcomes[scenario].result()

        test.scenario, test.level = scenario, level
        return test

    return decorate


@pytest.fixture(scope="module")
def outcomes(installed, request):
    installed.heal()
    if installed.values != VALUES:
        installed.install(VALUES)
    chosen = [item.function for item in request.session.items if item.module is request.module]
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        yield {test.scenario: pool.submit(_play, installed, test) for test in chosen}
        pool.shutdown(cancel_futures=True)


def _play(cluster, test):
    space = Space(cluster, test.level)
    try:
        test.scenario(space)
    except Exception as error:
        error.add_note(space.describe())
        raise
    finally:
        space.clear()

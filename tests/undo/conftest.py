import pytest

from tests.desk import Desk
from tests.undo.crashes import lose_node


@pytest.fixture(params=[Desk.crash, lose_node], ids=["killed", "node lost"])
def crash(request):
    return request.param

"""How fast one operation may use the store."""

import contextlib
from collections.abc import Callable, Iterator

from reprise_agent.pacing.paced import Paced
from reprise_agent.store.protocol import Store
from reprise_proto.v1.worker_pb2 import Order


@contextlib.contextmanager
def pacing(order: Order) -> Iterator[Callable[[Store], Store]]:
    rate = order.run.request.pacing.max_bandwidth
    yield lambda store: Paced(store, rate) if rate else store

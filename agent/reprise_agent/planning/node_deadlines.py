"""What one node's runs must know of each other, and of the node's own end."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from reprise_core.timing import Booking


class NodeDeadlines:
    """Times are on the monotonic clock."""

    def __init__(self) -> None:
        self.node_end: float | None = None
        """When the cloud will take the node away, once it has said so."""
        self._bookings: dict[object, Booking] = {}
        self._wakers: list[Callable[[], None]] = []
        self._lock = threading.Lock()

    def set_node_end(self, when: float | None) -> None:
        self.node_end = when
        self.wake_all()

    def wake_all(self) -> None:
        with self._lock:
            for wake in self._wakers:
                wake()

    def book(self, who: object, booking: Booking | None) -> list[Booking]:
        """Returns the others' bookings."""
        with self._lock:
            self._bookings.pop(who, None)
            others = list(self._bookings.values())
            if booking:
                self._bookings[who] = booking
        return others

    @contextlib.contextmanager
    def attended(self, who: object, wake: Callable[[], None]) -> Iterator[None]:
        with self._lock:
            self._wakers.append(wake)
        try:
            yield
        finally:
            with self._lock:
                self._wakers.remove(wake)
                self._bookings.pop(who, None)

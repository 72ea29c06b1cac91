"""The bound on how many of a node's jobs are checkpointed at once.

A checkpoint that a deadline depends on takes a slot even if none is free, so it never waits, and
makes the others wait. The last free slot is for a user who has none, since a job can make its own
checkpoint as slow as it likes.
"""

import contextlib
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from reprise_proto.errors import Cause, RepriseError
from reprise_proto.units import format_duration

PATIENCE_SECONDS = 600.0
_LOOK_SECONDS = 0.25


class SlotHolder(NamedTuple):
    owner: int
    run_id: str


class Slots:
    def __init__(self, most: int) -> None:
        self._most = most
        self._held: Counter[SlotHolder] = Counter()
        self._line: list[SlotHolder] = []
        self._changed = threading.Condition()

    @contextlib.contextmanager
    def seized(self, holder: SlotHolder) -> Iterator[None]:
        with self._changed:
            self._held[holder] += 1
        try:
            yield
        finally:
            with self._changed:
                self._held -= Counter([holder])
                self._changed.notify_all()

    @contextlib.contextmanager
    def awaited(
        self, holder: SlotHolder, needless: Callable[[], bool], patience: float = PATIENCE_SECONDS
    ) -> Iterator[bool]:
        """In order of arrival. Gives False, and no slot, once the wait is `needless`."""
        with contextlib.ExitStack() as stack:
            with self._changed:
                if wanted := self._wait(holder, needless, patience):
                    stack.enter_context(self.seized(holder))
            yield wanted

    def _wait(self, holder: SlotHolder, needless: Callable[[], bool], patience: float) -> bool:
        deadline = time.monotonic() + patience
        self._line.append(holder)
        try:
            while not needless():
                first = next(filter(self._has_room, self._line), None)
                if holder in self._held or holder == first:
                    return True
                if time.monotonic() > deadline:
                    raise RepriseError(
                        f"other jobs' checkpoints kept this node busy for "
                        f"{format_duration(patience)} (max-checkpoints is {self._most}).",
                        "Try again later. A checkpoint that stops its job never waits.",
                        Cause.RESOURCE_EXHAUSTED,
                    )
                self._changed.wait(_LOOK_SECONDS)
            return False
        finally:
            self._line.remove(holder)
            self._changed.notify_all()

    def _has_room(self, holder: SlotHolder) -> bool:
        has_one = any(other.owner == holder.owner for other in self._held)
        return len(self._held) + has_one < self._most

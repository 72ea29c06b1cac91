"""What has lately happened on this node, for anyone who follows it, and for the log."""

import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator

import structlog

from reprise_proto.v1.agent_pb2 import Event

_KEPT = 4096
_CHATTER = (Event.KIND_PHASE, Event.KIND_PROGRESS)


class Events:
    def __init__(self) -> None:
        self._recent: deque[Event] = deque(maxlen=_KEPT)
        self._total = 0
        self._changed = threading.Condition()

    def publish(self, event: Event) -> None:
        event.time = time.time()
        with self._changed:
            self._recent.append(event)
            self._total += 1
            self._changed.notify_all()
        if event.kind not in _CHATTER:
            facts = {
                "owner": event.owner,
                "job": event.name,
                "run": event.run_id,
                "text": event.text or None,
                "checkpoint": event.checkpoint.sequence or None,
            }
            structlog.get_logger().info(
                Event.Kind.Name(event.kind).removeprefix("KIND_").lower(),
                **{name: value for name, value in facts.items() if value is not None},
            )

    def follow(self, *, replay: bool, wanted: Callable[[], bool]) -> Iterator[Event]:
        """Until no longer `wanted`. A reader that falls far behind misses some."""
        with self._changed:
            start = 0 if replay else self._total
        return self._since(start, wanted)

    def _since(self, seen: int, wanted: Callable[[], bool]) -> Iterator[Event]:
        while wanted():
            with self._changed:
                if self._total == seen:
                    self._changed.wait(1)
                fresh = list(itertools.islice(reversed(self._recent), self._total - seen))
                seen = self._total
            yield from reversed(fresh)

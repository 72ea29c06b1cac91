"""Whether this node is drained. That outlasts the agent, and ends with the node's next boot."""

import contextlib
import math
import time
from collections.abc import Callable
from pathlib import Path

from reprise_agent.linux.replace import replace_file
from reprise_proto.errors import Cause, RepriseError
from reprise_proto.v1.scheduler_pb2 import Draining


class Drained(RepriseError):
    """Another node may take the job."""


class Drain:
    def __init__(self, path: Path, on_change: Callable[[], None]) -> None:
        self.state: Draining | None = None
        self._path = path
        self._on_change = on_change
        self._since = self._deadline = math.inf
        with contextlib.suppress(FileNotFoundError):
            self._take(Draining.FromString(path.read_bytes()))

    @property
    def immediate(self) -> bool:
        return self.state is not None and not self.state.HasField("deadline")

    def ends(self, grace: float) -> float:
        """When a job must be gone, on the monotonic clock. Infinite unless the node is drained."""
        return self._since + grace if self.immediate else self._deadline

    def begin(self, state: Draining) -> None:
        replace_file(self._path, state.SerializeToString())
        self._take(state)

    def end(self) -> None:
        self._path.unlink(missing_ok=True)
        self.state, self._deadline = None, math.inf
        self._on_change()

    def refuse_newcomer(self, node: str) -> None:
        if state := self.state:
            raise Drained(
                f"{node} is drained, and takes no jobs{because(state)}.",
                "Run the job on another node. Its checkpoints are kept.",
                Cause.UNAVAILABLE,
            )

    def _take(self, state: Draining) -> None:
        offset = time.monotonic() - time.time()
        self._since = state.since + offset
        self._deadline = state.deadline + offset if state.HasField("deadline") else math.inf
        self.state = state
        self._on_change()


def because(state: Draining) -> str:
    return f" ({state.reason})" if state.reason else ""

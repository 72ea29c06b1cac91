"""The back end that calls the driver API through cuda-bindings."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

from reprise_agent.gpu.callers import Callers
from reprise_agent.gpu.children import Deadline
from reprise_agent.gpu.driver import Call, Code, DriverReply


class Bindings:
    queries_at_once = 1  # A query is cheap, and another interpreter is not.

    def __init__(self, callers: Callers) -> None:
        self._callers = callers

    def call(
        self,
        call: Call,
        pids: Iterable[int],
        deadline: Deadline,
        *,
        lock_ms: int = 0,
        moves: Mapping[str, str] | None = None,
    ) -> dict[int, DriverReply]:
        shared = {"call": call, "timeout_ms": lock_ms, "pairs": list((moves or {}).items())}
        asked, named = itertools.tee(pids)
        answers = self._callers.ask(({**shared, "pid": pid} for pid in asked), deadline)
        return {pid: _reply(answer) for pid, answer in zip(named, answers, strict=True)}


def _reply(answer: Any) -> DriverReply:
    match answer:
        case None:
            return DriverReply(Code.HUNG)
        case {"code": int(code), "value": int(value)}:
            return DriverReply(code, value)
        case {"trouble": str(trouble)}:
            return DriverReply(Code.NOT_CALLED, detail=trouble)
    return DriverReply(Code.NOT_CALLED, detail="the answer made no sense")

"""A pool of `caller` processes. They are reused, as attaching to the driver can take seconds."""

import contextlib
import json
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

from reprise_agent.gpu import children
from reprise_agent.gpu.children import Child, Deadline, Spawn

_COMMAND = (sys.executable, "-I", str(Path(__file__).with_name("caller.py")))


class Callers:
    def __init__(self, spawn: Spawn) -> None:
        self._spawn = spawn
        self._pool: list[Child] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def ask(self, requests: Iterable[Mapping[str, object]], deadline: Deadline) -> list[Any]:
        """Makes all requests at once, each in its own process. One that hung is answered None."""
        asked: list[Child] = []
        try:
            for request in requests:
                if len(self._pool) == len(asked):
                    self._pool.append(children.start(self._spawn, _COMMAND))
                asked.append(child := self._pool[len(asked)])
                assert child.stdin
                with contextlib.suppress(BrokenPipeError):  # Its stderr will say why.
                    child.stdin.write(json.dumps(request).encode() + b"\n")
                    child.stdin.flush()
            return [self._answer(child, deadline) for child in asked]
        except BaseException:
            self.close()  # Or a late answer would be taken for that of the next request.
            raise

    @property
    def pid(self) -> int:
        """Of a caller that has answered, and so is in the job's cgroups."""
        return self._pool[0].pid

    def close(self) -> None:
        children.end(self._pool)
        self._pool.clear()

    def _answer(self, child: Child, deadline: Deadline) -> Any:
        try:
            line, complaint = children.read(child, deadline, line=True)
            return json.loads(line)
        except TimeoutError:
            answer = None
        except (ValueError, RecursionError):
            answer = {"trouble": children.last_line(complaint) or "the calling process died"}
        self._pool.remove(child)
        children.end([child])
        return answer

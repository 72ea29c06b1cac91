"""A collection of objects, kept up to date in the background."""

import threading
from collections import deque
from collections.abc import Iterator
from typing import Generic, TypeVar

import structlog
from pydantic import ValidationError

from reprise_core.apiserver.client import Json
from reprise_core.apiserver.objects import Object

T = TypeVar("T", bound=Object)


class Informer(Generic[T]):
    def __init__(self, shape: type[T], states: Iterator[dict[str, Json]]) -> None:
        self.ready = threading.Event()
        self._shape = shape
        self._latest: dict[str, Json] = {}
        self._deleted: deque[Json] = deque(maxlen=1000)
        self._parsed: dict[tuple[str, str], T | None] = {}
        threading.Thread(target=self._follow, args=(states,), daemon=True).start()

    def current(self) -> list[T]:
        versions = {(u, x["metadata"]["resourceVersion"]): x for u, x in self._latest.items()}
        self._parsed = {
            version: self._parsed[version] if version in self._parsed else self._parse(each)
            for version, each in versions.items()
        }
        return [each for each in self._parsed.values() if each]

    def deleted(self) -> list[T]:
        """The last state of those that have gone since the last call."""
        gone = (self._deleted.popleft() for _ in range(len(self._deleted)))
        return [each for each in map(self._parse, gone) if each]

    def _follow(self, states: Iterator[dict[str, Json]]) -> None:
        for state in states:
            self._deleted.extend(self._latest[uid] for uid in self._latest.keys() - state.keys())
            self._latest = state
            self.ready.set()

    def _parse(self, each: Json) -> T | None:
        try:
            return self._shape.model_validate(each)
        except ValidationError as error:
            name = each["metadata"].get("name")
            structlog.get_logger().warning("object passed over", name=name, why=str(error))
            return None

"""A call in a thread of its own.

An executor would not do: it joins its threads at exit, and one that is stuck in a dead file
system never returns.
"""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from reprise_core.linux import syscalls

T = TypeVar("T")


class Background(Generic[T]):
    _value: T

    def __init__(self, call: Callable[[], T], name: str = "") -> None:
        """`top -H` shows the name, which the threads that it starts inherit."""
        self._name = name
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._run, args=(call,), daemon=True)
        self._thread.start()

    def wait(self, seconds: float) -> bool:
        """Whether the call has ended."""
        self._thread.join(max(seconds, 0))
        return not self._thread.is_alive()

    def result(self) -> T:
        """What the call returned or raised. It must have a time-out of its own."""
        self._thread.join()
        if self._error is not None:
            raise self._error
        return self._value

    def _run(self, call: Callable[[], T]) -> None:
        try:
            if self._name:
                syscalls.name_thread(self._name)
            self._value = call()
        except BaseException as error:
            self._error = error

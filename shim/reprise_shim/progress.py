"""Long work, as a bar on a terminal and as plain lines elsewhere. Short work shows nothing."""

import os
import threading
import time
from typing import TYPE_CHECKING

from reprise_proto.units import format_size
from reprise_proto.v1.agent_pb2 import Event
from reprise_shim.voice import Voice

if TYPE_CHECKING:
    import rich.progress

_BEFORE_BAR_SECONDS = 1.0
_BETWEEN_LINES_SECONDS = 10.0


class Progress:
    def __init__(self, say: Voice) -> None:
        self._say = say
        self._draws = os.isatty(2) and not say.as_json and os.environ.get("TERM") != "dumb"
        self._operation = ""
        self._due = 0.0
        self._bar: rich.progress.Progress | None = None
        self._lock = threading.Lock()

    def show(self, doing: str, event: Event) -> None:
        with self._lock:
            now = time.monotonic()
            if event.operation_id != self._operation:
                self._operation = event.operation_id
                self._due = now + (_BEFORE_BAR_SECONDS if self._draws else _BETWEEN_LINES_SECONDS)
            if now < self._due:
                return
            if self._draws:
                self._draw(doing, event)
                return
            self._due = now + _BETWEEN_LINES_SECONDS
            self._say(
                f"{doing}: {format_size(event.bytes)} of about {format_size(event.total_bytes)}.",
                "progress",
                bytes=event.bytes,
                total_bytes=event.total_bytes,
            )

    def clear(self) -> None:
        """Before anything else is written."""
        with self._lock:
            if self._bar is not None:
                self._bar.stop()
                self._bar = None

    def _draw(self, doing: str, event: Event) -> None:
        if self._bar is None:
            self._bar = _new_bar(doing)
        self._bar.update(self._bar.task_ids[0], completed=event.bytes, total=event.total_bytes)
        self._bar.refresh()


def _new_bar(doing: str) -> "rich.progress.Progress":
    from rich import console, progress

    bar = progress.Progress(
        progress.TextColumn("reprise: {task.description}", markup=False),
        *(progress.BarColumn(), progress.DownloadColumn(), progress.TransferSpeedColumn()),
        console=console.Console(stderr=True),
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    bar.add_task(doing)
    bar.start()
    bar.console.show_cursor()  # The process may be killed before it could bring the cursor back.
    return bar

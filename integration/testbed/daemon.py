"""A foreground daemon on a host, with its output in a log file."""

import signal
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import IO

from testbed.waiting import wait_until


class Daemon:
    def __init__(
        self,
        launch: Callable[[IO[str]], "subprocess.Popen[str]"],
        ready: Callable[[], object],
        log: Path,
    ) -> None:
        self._launch = launch
        self._ready = ready
        self.log = log
        self.process: subprocess.Popen[str] | None = None

    def start(self, wait: bool = True) -> None:
        if self.process and self.process.poll() is None:
            raise RuntimeError(f"{self.log.stem} is already running")
        with self.log.open("a") as log:
            self.process = self._launch(log)
        if wait:
            self.wait_ready()

    def wait_ready(self) -> None:
        def ready() -> object:
            if self.process is None or self.process.poll() is not None:
                raise RuntimeError(f"{self.log.stem} ended:\n{self._last_words()}")
            return self._ready()

        try:
            wait_until(ready, 60, f"{self.log.stem} to be ready")
        except TimeoutError as error:
            error.add_note(self._last_words())
            raise

    def stop(self) -> None:
        self._end(signal.SIGTERM)

    def kill(self) -> None:
        """SIGKILL the daemon alone, as a crash would. Its children are not signalled."""
        self._end(signal.SIGKILL)

    def restart(self) -> None:
        self.stop()
        self.start()

    def _end(self, number: signal.Signals) -> None:
        if self.process:
            self.process.send_signal(number)
            self.process.wait(30)

    def _last_words(self) -> str:
        return self.log.read_text(errors="replace")[-4000:]

"""Steps inside CRIU: its ptrace calls, which are where it has its hands in the job."""

import os
import re
import signal
import subprocess
import threading
from contextlib import suppress

TRACED_FROM = {"checkpoint": "worker: begin dump #1", "restore": "worker: CRIU holds the job #1"}
CALL = "CRIU: ptrace #"
_STOPPED = re.compile(r"^(\d+) +--- stopped by SIGSTOP", re.MULTILINE)


class Tracer:
    """strace, on a CRIU or on the worker that is about to start one."""

    def __init__(self, log):
        self._log, self._strace = log, None

    def attach(self, pid, *options):
        argv = ["strace", "-f", f"-p{pid}", f"-o{self._log}", "-etrace=ptrace", *options]
        self._strace = subprocess.Popen(argv, stderr=subprocess.PIPE, text=True)
        assert "attached" in self._strace.stderr.readline()

    def stop_at(self, pid, step, on_step):
        """Calls `on_step` while CRIU stands still after that call."""

        def watch():
            while not (stopped := _STOPPED.search(self._log.read_text())):
                with suppress(subprocess.TimeoutExpired):
                    return self._strace.wait(0.02)
            self.close()
            on_step(step)
            with suppress(ProcessLookupError):
                os.kill(int(stopped[1]), signal.SIGCONT)
            return None

        self.attach(pid, f"-einject=ptrace:signal=STOP:when={step.removeprefix(CALL)}")
        threading.Thread(target=watch, daemon=True).start()

    def steps(self, request=""):
        """Of the calls so far that made that request."""
        calls = re.findall(r"ptrace\((\w+)", self._log.read_text()) if self._strace else []
        return [f"{CALL}{n}" for n, call in enumerate(calls, start=1) if request in call]

    def close(self):
        if self._strace:
            self._strace.terminate()
            self._strace.wait()

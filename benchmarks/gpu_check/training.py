"""One run of `job.py`, bare or under Reprise, and what it has done so far."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import time
from pathlib import Path

import psutil
from outcomes import Failed

STEPS = 4


class Training(contextlib.AbstractContextManager):
    def __init__(self, machine, name, *options, program="job.py"):
        self.name = name
        self.folder = machine.logs / name
        machine.make_folder(self.folder)
        self._machine = machine
        self.flags = []
        self.settings = {}
        self.command = [machine.python, machine.work / program, str(STEPS), *options]
        self.process = None
        self.allow(1)

    def __exit__(self, *_):
        if self.process and self.process.poll() is None:
            for process in self._tree():
                with contextlib.suppress(psutil.Error):
                    process.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(5)

    def start_bare(self, env=None):
        return self._start(self.command, env)

    def start(self):
        flags = ["--json", "--name", self.name, *self._machine.flags, *self.flags]
        return self._start(
            [self._machine.reprise, "run", *flags, "--", *self.command], self.variables()
        )

    def variables(self):
        return {f"REPRISE_{key.upper()}": str(value) for key, value in self.settings.items()}

    def peak_bytes(self):
        """The most that any of its processes has held."""
        statuses = (Path(f"/proc/{process.pid}/status").read_text() for process in self._tree())
        return 1024 * max(
            int(kb) for text in statuses for kb in re.findall(r"VmHWM:\s*(\d+)", text)
        )

    def allow(self, step):
        self.write_number("allowed", step)

    def write_number(self, name, number):
        # In place and in one write: a checkpoint may catch the job with this file open.
        file = os.open(self.folder / name, os.O_WRONLY | os.O_CREAT, 0o644)
        os.write(file, b"%8d" % number)
        os.close(file)

    def reach(self, step):
        self.allow(step)
        self._wait_for(lambda: f"step {step}:" in self.read("out"))
        return self

    def finish(self):
        """All that it printed."""
        self.reach(STEPS)
        self.expect(0)
        return self.read("out")

    def checkpoint(self, *flags):
        try:
            return self._machine.ask("checkpoint", self.name, *flags)["checkpoint"]
        finally:
            self._keep_criu_logs()

    def stop(self):
        checkpoint = self.checkpoint("--stop")
        self.expect(85)
        return checkpoint

    def restore(self):
        """Its phases."""
        earlier = len(self._events("continued"))
        self.start()
        try:
            self._wait_for(lambda: self._events("continued")[earlier:])
        finally:
            self._keep_criu_logs()
        return self._events("continued")[-1]["checkpoint"]["phases"]

    def read(self, name):
        return (self.folder / name).read_text(errors="replace")

    def _start(self, argv, env=None):
        with (self.folder / "out").open("a") as out, (self.folder / "err").open("a") as err:
            self.process = subprocess.Popen(
                argv,
                cwd=self.folder,
                env=self._machine.env | (env or {}),
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                start_new_session=True,
                **self._machine.identity,
            )
        return self

    def _tree(self):
        with contextlib.suppress(psutil.Error):
            root = psutil.Process(self.process.pid)
            return [root, *root.children(recursive=True)]
        return []

    def _events(self, kind):
        lines = self.read("err").split("\n")[:-1]
        return [json.loads(line) for line in lines if line.startswith(f'{{"reprise": "{kind}"')]

    def _wait_for(self, condition):
        while True:
            ended = self.process.poll() is not None
            if condition():
                return
            if ended:
                raise self._ended()
            time.sleep(0.02)

    def expect(self, status):
        if self.process.wait() != status:
            raise self._ended()

    def _ended(self):
        return Failed(f"The job exited with {self.process.returncode}: {self.read('err').strip()}")

    def _keep_criu_logs(self):
        for log in self._machine.runtime_dir.glob("logs/*.log"):
            with contextlib.suppress(OSError):
                shutil.copy(log, self._machine.logs)


def on_gpu(checkpoint):
    if "gpu-checkpoint" not in checkpoint["phases"]:
        raise Failed("Reprise did not see that the job uses CUDA.")
    return checkpoint["phases"]

"""The machine under test, with the bundle installed on it."""

import contextlib
import json
import os
import platform
import shutil
import subprocess
import time
from functools import cached_property
from pathlib import Path

import psutil
from outcomes import CannotRun, Failed

from reprise_agent.criu.install import archive
from reprise_agent.criu.install.prefix import installed, new_build
from reprise_agent.gpu.callers import Callers
from reprise_agent.gpu.driver import Patience
from reprise_agent.gpu.inventory import take_inventory
from reprise_agent.gpu.steps import Gpus
from reprise_proto.units import format_size

PIPES = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)


def spawn(argv, env):
    return subprocess.Popen(argv, env=env, **PIPES)


def bare_gpus():
    """Reprise's GPU steps, which need neither an agent nor a privilege."""
    return Gpus(spawn, None, False, Patience(query=10, lock=10, copy=20))


def no_phase(name):
    return contextlib.nullcontext()


class Machine:
    def __init__(self, work, python):
        self.work = work
        self.python = python
        """The one that has PyTorch."""
        self.reprise = work / "venv/bin/reprise"
        self.store = work / "store"
        self.runtime_dir = Path(f"/tmp/reprise-{os.geteuid()}")
        self.logs = work / "logs"
        self.logs.mkdir()
        self.lacks = ""
        """Why CRIU is not expected to work here."""
        self.identity = {}
        """Whom commands run as, in the arguments of `Popen`."""
        self.flags = []
        """For each verb."""
        self.env = os.environ | {
            "REPRISE_PREFIX": str(work / "criu"),
            "REPRISE_STORE": str(self.store),
            "XDG_CONFIG_HOME": str(work / "config"),
        }
        if libraries := os.environ.get("LD_LIBRARY_PATH"):  # Containers find the driver by it.
            self.env.setdefault("REPRISE_LD_LIBRARY_PATH", libraries)

    def run(self, *argv):
        """Its stdout. The check's own alarm is the time-out."""
        done = subprocess.run(
            argv, env=self.env, cwd="/", text=True, errors="replace", **PIPES, **self.identity
        )
        if done.returncode:
            said = f"{done.stderr}{done.stdout}".strip()
            raise Failed(said or f"{argv[0]} exited with {done.returncode}")
        return done.stdout

    def ask(self, *arguments):
        return json.loads(self.run(self.reprise, *arguments, *self.flags, "--json"))

    def make_folder(self, folder):
        folder.mkdir()
        os.chown(folder, self.identity.get("user", -1), -1)

    def cuda(self, pid, *calls):
        """Their seconds. They are NVIDIA's program's if there is one, and else the driver's own."""
        if not (program := shutil.which("cuda-checkpoint")):
            return json.loads(self.run(self.python, self.work / "plain.py", str(pid), *calls))
        return {f"gpu-{c}": self.timed(program, "--action", c, "--pid", str(pid)) for c in calls}

    def timed(self, *argv):
        started = time.monotonic()
        self.run(*argv)
        return time.monotonic() - started

    def forget_store(self):
        """So that a restore reads the disk."""
        for path in self.store.rglob("*"):
            with contextlib.suppress(OSError), path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    @cached_property
    def inventory(self):
        with contextlib.closing(Callers(spawn)) as callers:
            return take_inventory(callers, 20)

    def describe(self):
        capabilities = Path("/proc/self/status").read_text().partition("CapEff:")[2].split()[:1]
        yield "kernel", platform.release()
        yield "user", f"uid {os.geteuid()}, capabilities {''.join(capabilities)}"
        yield "memory available", format_size(psutil.virtual_memory().available)
        yield "disk free", format_size(shutil.disk_usage(self.work).free)
        yield "driver", self.inventory.driver_version or "NVML finds none"
        yield "cores", len(os.sched_getaffinity(0))
        yield "cuda-checkpoint", shutil.which("cuda-checkpoint") or "absent"
        yield "GPUs", [device.model for device in self.inventory.devices]

    def set_up_criu(self):
        """If its trial fails it is installed all the same, as jobs may need less than the trial."""
        exported = self.work / "criu.tar.gz"
        self.lacks = "CRIU's trial did not end."
        try:
            done = subprocess.run(
                [self.reprise, "setup", "--from", exported, "--json"],
                env=self.env,
                text=True,
                **PIPES,
            )
        finally:
            if not self.criu:
                with new_build(self.work / "criu") as build:
                    archive.unpack(exported, build)
        if done.returncode or not (report := json.loads(done.stdout))["proven"]:
            self.lacks = "CRIU cannot dump and restore here; see `criu` above."
            raise CannotRun(done.stderr.strip())
        self.lacks = ""
        yield "version", report["version"]

    @property
    def criu(self):
        return installed(self.work / "criu")

    def consult_doctor(self):
        done = subprocess.run([self.reprise, "doctor", "--json"], env=self.env, **PIPES)
        for check in json.loads(done.stdout)["checks"]:
            if check["status"] != "ok":
                yield check["name"], f"{check['status']}: {check['found']}"

    def require_room(self, size):
        gpus = self.inventory.devices
        for what, free in {
            "GPU memory": gpus[0].free_bytes if gpus else 0,
            "host memory": psutil.virtual_memory().available,
            f"disk in {self.work.parent}": shutil.disk_usage(self.work).free,
        }.items():
            if free < 1.1 * size:
                raise CannotRun(f"There is only {format_size(free)} of free {what}.")

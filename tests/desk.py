"""One user at one host of the testbed, typing `reprise` in a folder of their own."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import textwrap
from dataclasses import dataclass, field, replace
from pathlib import Path

from testbed import Host, wait_until
from testbed.waiting import SLOWDOWN

PRODUCT = Path(os.environ.get("TESTBED_PRODUCT", sys.prefix))
REPRISE = PRODUCT / "bin/reprise"
WORKLOADS = Path(os.environ.get("TESTBED_WORKLOADS", "/opt/reprise-test/workloads"))
TOOLS = Path(os.environ.get("TESTBED_TOOLS", "/opt/reprise-test"))
APPTAINER = TOOLS / "apptainer/bin/apptainer"
PYTHON = "/usr/bin/python3"
PROGRAMS = Path(__file__).with_name("programs")
PATIENCE = 120
OBSTACLE = (
    "import ctypes, os; c = ctypes.CDLL(None); "
    "c.mq_open(name := b'/%d' % os.getpid(), 0o102, 0o600, None); c.mq_unlink(name)"
)
"""A line of Python after which a job cannot be saved: it holds a POSIX message queue."""

_PRELUDE = """\
import os, sys, time
HOME = os.getcwd()
with open("starts", "a") as starts:
    starts.write("x")
def pause(number):
    sys.stdout.flush()
    if not os.path.exists(f"{HOME}/paused-{number}"):
        os.mknod(f"{HOME}/paused-{number}")
    while not (os.path.exists(f"{HOME}/go-{number}") or os.path.exists(f"{HOME}/go")):
        time.sleep(0.01)
"""


def stages(count, megabytes=2):
    return [PYTHON, "stages.py", str(count), str(megabytes)]


@dataclass
class Running:
    """A `reprise run`, whose output is appended to files in its folder."""

    process: subprocess.Popen
    out: Path
    err: Path
    host: Host

    @property
    def pid(self):
        """As the site knows it."""
        return self.host.pid_of(self.process)

    def wait_for(self, text, file=None):
        """Until `text` is in its output. Fails at once if it ends without."""
        file = file or self.out

        def seen():
            ended = self.process.poll() is not None
            found = file.exists() and text in file.read_text(errors="replace")
            assert found or not ended, f"ended with {self.process.returncode}: {self.said}"
            return found

        wait_until(seen, PATIENCE, f"{text!r} in {file}")
        return self

    def wait_to_say(self, text):
        return self.wait_for(text, self.err)

    @property
    def said(self):
        return self.err.read_text(errors="replace")

    def wait(self):
        return self.process.wait(SLOWDOWN * PATIENCE)

    def expect(self, status):
        assert self.wait() == status, f"{self.wait()}: {self.said}"
        return self

    def evict(self):
        self.process.terminate()
        wait_until(
            lambda: self.process.poll() is not None or "could not be checkpointed" in self.said,
            PATIENCE,
            "the eviction to end",
        )
        assert self.process.poll() == 85, self.said
        return self

    def kill(self):
        self.process.kill()
        self.wait()


@dataclass
class Desk:
    host: Host
    user: str
    folder: Path
    name: str
    env: dict = field(default_factory=dict)
    started: list = field(default_factory=list)

    @classmethod
    def new(cls, host, user):
        folder = Path(tempfile.mkdtemp(prefix="job-", dir=host.homes / user))
        shutil.copytree(PROGRAMS, folder, dirs_exist_ok=True)
        owner = (host.homes / user).stat()
        for path in (folder, *folder.rglob("*")):
            os.chown(path, owner.st_uid, owner.st_gid)
        return cls(host, user, folder, folder.name)

    def at(self, host):
        return replace(self, host=host)

    def write(self, name, text="", mode=0o644):
        path, owner = self.folder / name, self.folder.stat()
        path.write_text(text)
        os.chown(path, owner.st_uid, owner.st_gid)
        path.chmod(mode)
        return path

    def read(self, name):
        return (self.folder / name).read_text()

    def run(self, argv, env=None, **options):
        env = self.env | (env or {})
        return self.host.run(argv, user=self.user, cwd=self.folder, env=env, **options)

    def shell(self, script, **options):
        """In which `reprise` is on the PATH."""
        return self.run(["bash", "-c", f"PATH={REPRISE.parent}:$PATH\n{script}"], **options)

    def reprise(self, *args, **options):
        return self.run([REPRISE, *args], **options)

    def refused(self, *args, **options):
        result = self.reprise(*args, check=False, **options)
        assert result.returncode == 125, result.stderr
        assert "Traceback" not in result.stderr
        return result.stderr

    def json(self, *args, **options):
        return json.loads(self.reprise(*args, "--json", **options).stdout)

    def show(self):
        return self.json("show", self.name)

    def checkpoint(self, *flags):
        return self.json("checkpoint", self.name, *flags)["checkpoint"]

    def start(self, command, *flags, env=None, **options):
        out, err = self.folder / "out", self.folder / f"err-{len(self.started)}"
        for path in (out, err):
            if not path.exists():
                self.write(path.name)
        with out.open("a") as stdout, err.open("a") as stderr:
            process = self.host.popen(
                [REPRISE, "run", "--name", self.name, *flags, "--", *command],
                user=self.user,
                cwd=self.folder,
                env=self.env | (env or {}),
                **({"stdout": stdout, "stderr": stderr} | options),
            )
        self.started.append(process)
        return Running(process, out, err, self.host)

    def finish(self, command, *flags, falls_back=False):
        """Runs a job of `stages` to its end. An older checkpoint would hide a failed restore."""
        self.write("go")
        ended = self.start(command, *flags).expect(0)
        assert ("fell back" in ended.said) == falls_back, ended.said
        return ended

    def script(self, text, name="job.py"):
        """The command for a Python job, which can `pause(N)` until the test writes `go-N`."""
        self.write(name, _PRELUDE + textwrap.dedent(text))
        return [PYTHON, name]

    def reach(self, running, pause):
        """Lets a script run up to that pause."""
        for earlier in range(pause):
            self.write(f"go-{earlier}")
        return running.wait_for("", self.folder / f"paused-{pause}")

    def crash(self, running):
        """SIGKILL, as at a node's failure, but without the wait for its heartbeat."""
        running.kill()
        wait_until(lambda: self.show()["state"] == "interrupted", PATIENCE, "the release")

    def uninterrupted(self, command):
        other = Desk.new(self.host, self.user)
        other.write("go")
        for script in self.folder.glob("job*"):
            other.write(script.name, script.read_text())
        return other.run(command).stdout

    def assert_continued(self, command):
        """The proof of a restore: the same output as without Reprise, from a single start."""
        assert self.read("out") == self.uninterrupted(command)
        assert self.read("starts") == "x"

    def stored(self, pattern):
        job = self.show()
        return sorted(Path(job["store"], str(job["owner"]), self.name).glob(pattern))

    def clear(self):
        for process in self.started:
            process.kill()
            process.wait()

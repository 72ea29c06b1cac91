"""One training job under plain CRIU and one under Reprise, behind the same few verbs."""

import os
import shutil
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from benchmarks.meters import first_read
from reprise_agent.criu.install.locate import find_criu
from tests.desk import PATIENCE, WORKLOADS, Desk

PAGE = 4096


class Taken(NamedTuple):
    seconds: float
    freeze: float
    megabytes: float


def timed(action):
    started = time.monotonic()
    action()
    return time.monotonic() - started


def forget(paths):
    """Drops files from the page cache."""
    for path in paths:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


class Trainer:
    def __init__(self, host, user, program, *arguments):
        self.desk = Desk.new(host, user)
        self.desk.write(program, Path(__file__).with_name(program).read_text())
        self.command = [WORKLOADS / "bin/python", program, *map(str, arguments)]

    def tell(self, word):
        with self.obeying(word):
            pass

    @contextmanager
    def obeying(self, word):
        """Leaves when the job has carried out the order, and so is running."""
        order = self.desk.write("draft", word).rename(self.desk.folder / "order")
        yield
        deadline = time.monotonic() + 5 * PATIENCE
        while order.exists():
            self.check()
            assert time.monotonic() < deadline, "the job does not answer"
            time.sleep(0.005)

    def check(self):
        """Raises if the job is known to have failed."""


class Plain(Trainer):
    """`criu dump` and `criu restore` as root, with image files on the store's disk."""

    def __init__(self, host, gigabytes):
        super().__init__(host, "root", "trainer.py", gigabytes, "full")
        self._images = self.desk.folder / "images"
        self._alive = True
        with self.obeying("answer"):
            script = 'setsid "$@" </dev/null >/dev/null 2>&1 & echo $!'
            self._pid = self.desk.run(["sh", "-c", script, "sh", *self.command]).stdout.strip()

    def stop(self):
        shutil.rmtree(self._images, ignore_errors=True)
        self._images.mkdir()
        os.sync()

        def dump():
            self._criu("dump", f"--tree={self._pid}")
            subprocess.run(["sync", "--file-system", self._images], check=True)

        self._alive = False
        return timed(dump)

    def restore(self):
        def restore():
            with self.obeying("answer"):
                self._criu("restore", "--restore-detached")

        forget(self._images.iterdir())
        seconds = timed(restore)
        self._alive = True
        return seconds

    def largest_image(self):
        return max(self._images.iterdir(), key=lambda path: path.stat().st_size)

    def nonzero_bytes(self):
        """Of the pages in the last dump."""
        total, zeros = 0, bytes(PAGE)
        for path in self._images.glob("pages-*.img"):
            with path.open("rb") as file:
                total += PAGE * sum(page != zeros for page in iter(lambda: file.read(PAGE), b""))
        return total

    def end(self):
        if self._alive:
            self.desk.run(["kill", "-KILL", self._pid])
        shutil.rmtree(self.desk.folder)

    def _criu(self, *arguments):
        common = [f"--images-dir={self._images}", "--manage-cgroups=ignore", "--no-default-config"]
        self.desk.run([*find_criu().command, *arguments, *common], timeout=5 * PATIENCE)


class Reprised(Trainer):
    """`reprise run` as an ordinary user under a site agent."""

    def __init__(self, site, host, command, *flags):
        super().__init__(host, "alice", *command)
        self._flags = flags
        self._stored = site.store / str(self.desk.folder.stat().st_uid) / self.desk.name
        self._start()

    def stop(self):
        """Seconds from SIGTERM until `reprise run` has exited, which is after the commit."""
        os.sync()
        process = self._running.process
        seconds = timed(lambda: (process.terminate(), process.wait()))
        self._running.expect(85)
        return seconds

    def restore(self):
        forget(self.files())
        seconds = timed(self._start)
        self._running.wait_to_say("continuing")
        return seconds

    def start_up(self):
        """Restores it from a directory. The seconds until a pack was first read."""
        forget(self.files())
        with first_read(self._stored / "packs") as waited:
            self._start()
        return waited[0]

    def checkpoint(self):
        """One that lets the job go on. The freeze is as the job saw it."""
        before = set(self.files())
        self.tell("answer")
        seconds = self.desk.checkpoint()["seconds"]
        self.tell("answer")
        added = sum(size for path, size in self.files().items() if path not in before)
        return Taken(seconds, float(self.desk.read("pause")), added / 1e6)

    def files(self):
        """The sizes of its packs and manifests."""
        sizes = {}
        for path in (*self._stored.glob("packs/*"), *self._stored.glob("checkpoints/*")):
            try:
                sizes[path] = path.stat().st_size
            except FileNotFoundError:
                continue  # It was collected just now.
        return sizes

    def drop_checkpoints(self):
        """So that the next one has nothing to share, like the first."""
        for path in self.files():
            path.unlink(missing_ok=True)

    def check(self):
        assert self._running.process.poll() is None, self._running.said

    def end(self):
        self.desk.clear()
        self.drop_checkpoints()

    def _start(self):
        with self.obeying("answer"):
            self._running = self.desk.start(self.command, *self._flags)

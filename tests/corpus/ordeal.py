"""Evicts a job that knows nothing of the test, at seeded moments, and compares what it leaves.

Such a job waits for nobody, so a moment is a fraction of the size that one of its files reaches
in an uninterrupted run. On a slow machine the job may still end before its last eviction. That
proves nothing either way, and the ordeal is repeated with twice the work.
"""

import hashlib
import itertools
import json
import os
import random
import re
import shutil
import time
from collections import deque
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

from testbed import wait_until
from testbed.namespaces import SYSTEM_PATH
from tests.desk import PATIENCE, TOOLS, WORKLOADS

SEED = os.environ.get("CORPUS_SEED", "1")
JOBS = Path(__file__).with_name("jobs")
_SIZES = (1, 2, 4, 8)
_LATEST_MOMENT = 0.5
"""Leaves time for the evictions themselves, during much of which the job runs on."""
_NOT_RESULTS = ("err-*",)
"""Standard error, which has Reprise's messages."""


@dataclass(frozen=True)
class Case:
    job: str
    """The folder in jobs/. Its job.sh takes the amount of work, then `arguments`."""
    progress: str
    """A file that grows steadily."""
    arguments: tuple[str, ...] = ()
    varying_text: tuple[str, ...] = ()
    """Expressions for the text that differs between any two runs, such as timings."""
    varying_files: tuple[str, ...] = ()
    """Patterns for the files that do."""


class Outrun(Exception):
    """The job ended before an eviction."""


def assert_survives(case, desk, hosts):
    """`hosts` yields the host for each run."""
    for size in _SIZES:
        ordeal = _Ordeal(case, desk, hosts, size)
        expected = ordeal.uninterrupted()
        try:
            results = ordeal.interrupted()
        except Outrun:
            continue
        assert results == expected
        return
    raise AssertionError("The job always ended before its last eviction.")


class _Ordeal:
    def __init__(self, case, desk, hosts, size):
        self._case, self._desk, self._hosts = case, desk, hosts
        script = "echo started >>starts; . ./job.sh"
        self._command = ["bash", "-euo", "pipefail", "-c", script, "job", str(size)]
        self._command += case.arguments
        self._env = {"PATH": f"{WORKLOADS}/bin:{SYSTEM_PATH}", "TESTBED_WORKLOADS": WORKLOADS}
        self._env |= {"TESTBED_TOOLS": TOOLS}

    def uninterrupted(self):
        """In the same folder, whose path may be in the results."""
        self._lay_out()
        command = ["sh", "-c", '"$@" >out', "sh", *self._command]
        began = time.monotonic()
        self._desk.at(next(self._hosts)).run(command, self._env, timeout=3 * PATIENCE)
        self._interval = f"{min(3, (time.monotonic() - began) / 10):.1f}s"
        self._full_size = self._progress()
        return self._results()

    def interrupted(self):
        self._lay_out()
        chance = random.Random(f"{SEED} {self._case.job} {self._case.arguments}")
        kills = [True, False, chance.random() < 0.5]
        chance.shuffle(kills)
        moments = sorted(chance.uniform(0, _LATEST_MOMENT) for _ in kills)
        plan = deque(zip(moments, kills, strict=True))
        saved, killed = 0, False
        for run in itertools.count(1):
            moment, kill = plan.popleft() if plan else (None, False)
            running, restored = self._begin(*(["--every", self._interval] if kill else []))
            print(f"run {run}: checkpoint {restored}, {self._progress()}/{self._full_size} bytes")
            assert restored >= saved, running.said
            if killed and restored > saved:
                # A later checkpoint came just before the kill, so perhaps no file had moved on.
                plan.append((0, True))
            if moment is None and not plan:
                break
            self._pass(running, max(self._progress(), (moment or 0) * self._full_size))
            saved = self._kill(running, restored) if kill else self._terminate(running)
            killed = kill
        assert running.process.wait(3 * PATIENCE) == 0, running.said
        _assert_no_trouble(running)
        assert self._desk.read("starts") == "started\n"
        assert self._desk.show()["runs"] == run
        return self._results()

    def _begin(self, *flags):
        """Returns the run, and the number of the checkpoint that it continues from, or 0."""
        self._desk = self._desk.at(next(self._hosts))
        running = self._desk.start(self._command, "--json", *flags, env=self._env)

        def begun():
            ended = running.process.poll() is not None
            events = _events(running, "started", "continued")
            assert events or not ended, running.said
            return events

        (event,) = wait_until(begun, PATIENCE, "the job to begin")
        return running, event["checkpoint"]["sequence"] if "checkpoint" in event else 0

    def _terminate(self, running):
        running.process.terminate()
        self._wait(running, lambda: running.process.poll() == 85, "the eviction")
        return _events(running, "stopped")[0]["checkpoint"]["sequence"]

    def _kill(self, running, restored):
        def newest():
            found = [entry["checkpoint"] for entry in self._logged("checkpointed")]
            return max((number for number in found if number > restored), default=None)

        saved = self._wait(running, newest, "a periodic checkpoint")
        ends = len(self._logged("ended"))
        self._pass(running, self._progress())
        running.kill()
        _assert_no_trouble(running)
        wait_until(lambda: len(self._logged("ended")) > ends, PATIENCE, "the release")
        if self._progress() >= self._full_size:
            raise Outrun
        return saved

    def _logged(self, event):
        """By the host's agent. Asking `reprise show` takes long enough for the job to get away."""
        lines = re.findall(r"^(\{.*)\n", self._desk.host.agent.log.read_text(), re.MULTILINE)
        wanted = {"job": self._desk.name, "event": event}.items()
        return [entry for entry in map(json.loads, lines) if wanted <= entry.items()]

    def _pass(self, running, size):
        self._wait(running, lambda: self._progress() > size, f"more than {size:.0f} bytes")

    def _wait(self, running, condition, what):
        def met():
            status, value = running.process.poll(), condition()
            _assert_no_trouble(running)
            if status == 0:
                raise Outrun
            assert value or status is None, running.said
            return value

        try:
            return wait_until(met, PATIENCE, what)
        except TimeoutError as error:
            error.add_note(running.said)
            raise

    def _progress(self):
        file = self._desk.folder / self._case.progress
        return file.stat().st_size if file.exists() else 0

    def _lay_out(self):
        desk = self._desk
        desk.clear()
        desk.name += "+"
        for path in desk.folder.iterdir():
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        for path in (JOBS / self._case.job).iterdir():
            desk.write(path.name, path.read_text())

    def _results(self):
        folder, skipped = self._desk.folder, _NOT_RESULTS + self._case.varying_files
        files = {str(path.relative_to(folder)): path for path in folder.rglob("*")}
        return {
            name: self._steady(path.read_bytes())
            for name, path in files.items()
            if path.is_file() and not any(fnmatch(name, pattern) for pattern in skipped)
        }

    def _steady(self, content):
        """Text as its lines, so that a failure shows which differ."""
        if b"\0" in content:
            return hashlib.sha256(content).hexdigest()
        text = content.decode()
        for varying in self._case.varying_text:
            text = re.sub(varying, "(varies)", text, flags=re.MULTILINE)
        return text.split("\n")


def _events(running, *kinds):
    """The job's own messages may leave a line unfinished before one of Reprise's."""
    events = map(json.loads, re.findall(r'(\{"reprise": .*)\n', running.said))
    return [event for event in events if event["reprise"] in kinds]


def _assert_no_trouble(running):
    for event in _events(running, "notice", "not-stopped"):
        assert not re.search("be checkpointed|cannot be undone", event["text"]), event["text"]

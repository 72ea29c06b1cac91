"""A made-up centre whose accounting history is generated, so that its truth is known.

    python -m tests.screen.centre FOLDER

writes before.txt and after.txt, from which the picture in docs/trial.md is made.
"""

import dataclasses
import itertools
import random
import sys
import time
from dataclasses import dataclass
from pathlib import Path

MINUTE, HOUR, DAY = 60, 3600, 86400
JANUARY, APRIL = 1735689600, 1743552000
COLUMNS = (
    *("JobID", "User", "Account", "Partition", "QOS", "State", "Submit", "Eligible", "Start"),
    *("End", "Elapsed", "Timelimit", "NNodes", "AllocTRES", "Flags", "JobName"),
)


def stamp(seconds):
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds))


def clock(seconds):
    days = f"{seconds // DAY}-" if seconds >= DAY else ""
    return days + time.strftime("%H:%M:%S", time.gmtime(seconds))


@dataclass
class Run:
    id: str
    state: str = "COMPLETED"
    submit: int = JANUARY
    elapsed: int = HOUR
    name: str = "job"
    user: str = "user1"
    wait: int | None = 0
    """None if it never started."""
    held: int = 0
    account: str = "acct1"
    partition: str = "cpu"
    qos: str = "normal"
    limit: int = DAY
    nodes: int = 1
    gpus: int = 0
    backfilled: bool = False

    @property
    def start(self):
        return self.submit + self.held + self.wait

    @property
    def end(self):
        return self.start + self.elapsed

    def cells(self):
        ran = self.wait is not None
        gpus = (
            f"gres/gpu:a100={self.gpus},gres/gpu={self.gpus},gres/gpumem=40G," if self.gpus else ""
        )
        values = (
            *(self.id, self.user, self.account, self.partition, self.qos, self.state),
            *(stamp(self.submit), stamp(self.submit + self.held)),
            stamp(self.start) if ran else "None",
            stamp(self.end) if ran and self.state != "RUNNING" else "Unknown",
            *(clock(self.elapsed if ran else 0), clock(self.limit), str(self.nodes)),
            f"billing=8,cpu=8,{gpus}mem=64G,node={self.nodes}" if ran else "",
            "SchedBackfill,StartReceived" if self.backfilled else "SchedMain",
            self.name,
        )
        return dict(zip(COLUMNS, values, strict=True))

    def step(self, suffix, name):
        blank = dict.fromkeys(("User", "Partition", "QOS", "Timelimit", "Flags"), "")
        return self.cells() | blank | {"JobID": f"{self.id}.{suffix}", "JobName": name}

    def as_of(self, moment):
        """What an export at that moment would show."""
        if self.wait is None or self.end <= moment:
            return self
        if self.start <= moment:
            return dataclasses.replace(self, state="RUNNING", elapsed=moment - self.start)
        return dataclasses.replace(self, state="PENDING", wait=None)


def export(runs, columns=COLUMNS, delimiter="|", header=True):
    rows = [run if isinstance(run, dict) else run.cells() for run in runs]
    lines = [columns] * header + [[row[column] for column in columns] for row in rows]
    return "".join(delimiter.join(line) + "\n" for line in lines)


@dataclass
class Habit:
    """One user's work. Each of its lanes does one piece after another."""

    name: str
    user: str
    account: str
    hours: tuple[float, float]
    lanes: int = 1
    limit: int = DAY
    nodes: int = 1
    gpus: int = 0
    qos: str = "normal"
    renames: bool = False
    gives_up: float = 0
    preempted: float = 0

    @property
    def partition(self):
        return "spot" if self.preempted else "gpu" if self.gpus else "cpu"


HABITS = (
    Habit("finetune_{}", "ml04", "language", (10, 70), lanes=5, gpus=4),
    Habit("assembly-{}", "bio11", "genomics", (15, 90), lanes=6, limit=2 * DAY),
    Habit("md_gromacs_{}", "chem02", "chemistry", (30, 100), lanes=3, nodes=2),
    Habit("ocean_{}", "geo07", "climate", (12, 60), nodes=8, renames=True),
    Habit("mcmc_{}_seed{}", "astro03", "cosmology", (8, 50), gives_up=0.3),
    Habit("segment_{}", "ml09", "vision", (2, 20), lanes=4, gpus=1, preempted=0.35),
    Habit("jupyter", "ml02", "vision", (2, 9), limit=8 * HOUR, gpus=1, gives_up=1),
    Habit("dft_{}", "chem05", "chemistry", (60, 150), lanes=5, limit=7 * DAY, qos="week"),
    Habit("phylo_{}", "bio03", "genomics", (50, 160), lanes=3, limit=7 * DAY, qos="week"),
    Habit("cfd_{}", "eng01", "engineering", (2, 20), lanes=8, nodes=4),
    Habit("infer_{}", "ml04", "language", (1, 6), lanes=5, gpus=2),
)


class Centre:
    """`pieces` is the truth: each is the runs of one piece of work, with its habit.

    With `reprise`, work is requeued at its limit and continues. `slowdown` stretches all work,
    and `congestion` all waits.
    """

    def __init__(
        self, seed=1, begin=JANUARY, days=90, reprise=False, slowdown=1, congestion=1, flood=40
    ):
        self._random = random.Random(seed)
        self._ids = itertools.count(1_000_000 + (begin - JANUARY) // 10)
        self._reprise, self._slowdown, self._congestion = reprise, slowdown, congestion
        self._busy = [self._random.lognormvariate(0, 0.25) for _ in range(days + 60)]
        self.begin, self.end = begin, begin + days * DAY
        self.pieces = [(habit, piece) for habit in HABITS for piece in self._lanes(habit)]
        self.flood = [
            self._run(
                Habit("tile_{}", "geo01", "climate", (0, 0)),
                f"tile_{number}",
                begin + day * DAY + HOUR,
                20,
            )
            for day in range(0, days, 3)
            for number in range(flood)
        ]
        self.runs = sorted(
            [*(run for _, runs in self.pieces for run in runs), *self.flood],
            key=lambda run: run.submit,
        )

    def snapshot(self):
        return [run.as_of(self.end) for run in self.runs if run.submit <= self.end]

    def _lanes(self, habit):
        for lane in range(habit.lanes):
            now = self.begin + self._random.randrange(6 * HOUR)
            while now < self.end:
                piece = self._piece(habit, now, habit.name.format(next(self._ids) % 100_000, lane))
                yield piece
                # After giving up, long enough that new work is not taken for another try.
                pause = 4 * DAY if piece[-1].state == "TIMEOUT" else 0
                now = piece[-1].end + pause + self._random.randrange(MINUTE, 12 * HOUR)

    def _piece(self, habit, now, name):
        left = round(self._random.uniform(*habit.hours) * HOUR * self._slowdown)
        limit, saved = habit.limit, self._reprise and habit.name != "jupyter"
        if saved and habit.qos != "normal" and self._random.random() < 0.8:
            habit, limit = dataclasses.replace(habit, qos="normal", limit=2 * DAY), 2 * DAY
        runs = []
        while True:
            preempted = self._random.random() < habit.preempted
            length = self._random.randrange(600, min(left, limit) + 601) if preempted else limit
            run = self._run(habit, name, now, min(left, length))
            if runs and (saved or runs[-1].state == "PREEMPTED"):
                run.id = runs[-1].id
            runs.append(run)
            if left <= length:
                return runs
            run.state = "REQUEUED" if saved else "PREEMPTED" if preempted else "TIMEOUT"
            left -= length if saved else length * 3 // 4
            if run.state == "TIMEOUT" and self._random.random() < habit.gives_up:
                return runs
            now = run.end + (
                self._random.randrange(MINUTE, 16 * HOUR) if run.state == "TIMEOUT" else 0
            )
            name = (
                habit.name.format(next(self._ids) % 100_000)
                if habit.renames and not saved
                else name
            )

    def _run(self, habit, name, submit, elapsed):
        mean = 50 * MINUTE * self._congestion * self._busy[(submit - self.begin) // DAY]
        return Run(
            *(str(next(self._ids)), "COMPLETED", submit, elapsed, name, habit.user),
            wait=round(self._random.expovariate(1 / mean)),
            backfilled=self._random.random() < 0.4,
            **{
                key: getattr(habit, key)
                for key in ("account", "partition", "qos", "limit", "nodes", "gpus")
            },
        )


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    (folder / "before.txt").write_text(export(Centre(flood=400).snapshot()))
    (folder / "after.txt").write_text(export(Centre(2, APRIL, reprise=True, flood=400).snapshot()))

"""Undoing all that a job did to files after a checkpoint, or refusing to.

All is decided, and the plan is in the store, before a file is changed. The next restore finishes a
plan that was cut short. Of a job's several parts the first undoes whatever it can see.
"""

import contextlib
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from reprise_agent.files.last_run import BETWEEN_NODES, LastRun
from reprise_agent.files.places import is_excluded
from reprise_agent.files.undo.edits import Edits, Evidence
from reprise_agent.files.undo.plan import STEPS, Planner, carry_out, take_step
from reprise_agent.files.undo.records import Damaged, Log, read_log
from reprise_agent.files.undo.replay import Replay
from reprise_agent.files.undo.stretches import Stretches, remove_log
from reprise_agent.files.undo.tree import Tree
from reprise_agent.files.undone import Undone
from reprise_agent.files.view import View, few, shown
from reprise_agent.job import Job
from reprise_proto.errors import Cause, RepriseError
from reprise_proto.v1.process_pb2 import SavedFiles
from reprise_proto.v1.undo_pb2 import Stretch, UndoPlan

ACCEPT = "--accept-changed-files"
_CACHES = (b"*/__pycache__", b"*/.cache")
"""Any state of these is a valid one, and many jobs write them."""


class FilesChanged(RepriseError):
    """No older checkpoint would fare better."""


@dataclass
class Undoing:
    job: Job
    view: View
    stretches: Stretches
    undone: Undone
    sequence: int

    def __post_init__(self) -> None:
        self.notices: list[str] = []
        self.left_behind: list[bytes] = []
        """Logs that are in another node's scratch."""
        self.returned: list[bytes] = []
        """Names that the job had removed or renamed."""
        self._plan: UndoPlan | None = None
        self._strays: list[bytes] = []
        self.lasts = not self.stretches.read_only
        self._accepts = self.job.run.request.process.accept_changed_files

    @property
    def has_log(self) -> bool:
        return (self.sequence, self.job.part) in self.stretches.listed()

    def finish_earlier(self) -> None:
        self.stretches.drop_drafts()
        if self.lasts and (plan := self.stretches.plan(self.job.part)):
            carry_out(self.view, plan, STEPS, self.stretches.save_plan)
            self._use_up(plan)

    def bounded(self, last_run: LastRun) -> LastRun:
        """A restore that is refused is a run too, so the first to ask notes when the job ended.

        In one that failed, some parts may have run and others not.
        """
        parts = [part for n, part in self._to_undo(self.stretches.listed()) if n == self.sequence]
        if self.job.part not in parts:
            return last_run
        try:
            stretches = {part: self.stretches.load(self.sequence, part) for part in parts}
        except RepriseError as error:
            if last_run.ran_on or error.cause is not Cause.DATA_LOSS:
                raise
            return last_run
        self.left_behind += stretches[self.job.part].left_behind
        if stretches[self.job.part].abandoned:
            raise RepriseError("its files have since gone back to an older checkpoint.")
        if not last_run.ended_by:
            return last_run
        for stretch in (each for each in stretches.values() if not each.ended_by):
            stretch.ended_by = last_run.ended_by
            self.stretches.save(stretch)
        noted = max(each.ended_by for each in stretches.values())
        if self.job.part:  # The first part noted it, by its own clock.
            noted = max(noted, min(last_run.ended_by, noted + BETWEEN_NODES))
        return replace(last_run, ended_by=noted)

    @contextlib.contextmanager
    def applied(self, saved: SavedFiles, last_run: LastRun) -> Iterator[None]:
        """Taken back if the block fails before `commit`."""
        stretches, logs = self._logs() if last_run.ran_on else ([], [])
        logs, tree = [*self._logs_of_earlier_visits(), *logs], Tree(self.view)
        outputs = {found.path: found for found in self.job.run.request.process.outputs}
        evidence = Evidence(self.view, last_run, {f.path: f for f in saved.files}, outputs)
        with Edits(tree, evidence) as edits:
            replay = Replay(tree, edits, evidence)
            replay.run(logs)
        spared = (*saved.excluded, *_CACHES)
        conflicts = [
            f"{_named(path, tree)} {why}."
            for path, why in sorted(replay.conflicts.items())
            if why and self.lasts and not (path in outputs or is_excluded(path, spared))
        ]
        self._refuse("files that the job changed after the checkpoint cannot go back:", conflicts)
        plan = UndoPlan(sequence=self.sequence, claim_id=self.job.run.claim_id)
        plan.logs.extend(log.path for log in logs if log.records)
        if not plan.logs:
            yield
            return
        for stretch in (each for each in stretches if each.unrecorded):
            self.stretches.save(stretch)
        self._plan = plan
        try:
            Planner(self.view, self.undone, plan, b"work-" + os.urandom(6).hex().encode()).fill(
                tree
            )
            self.returned = [move.target for move in plan.returns]
            self.stretches.save_plan(plan)
            carry_out(self.view, plan, STEPS, self.stretches.save_plan)
            yield
        except BaseException:
            if self._plan:
                self._take_back(plan)
            raise

    def commit(self) -> None:
        """The job is about to run, and this part's stretches from the checkpoint on are over."""
        plan, self._plan = self._plan, None
        self.undone.is_needed |= bool(plan)
        self._use_up(plan or UndoPlan(sequence=self.sequence))
        for log in self._strays:
            self.stretches.drop_log(self.view, log)

    def _logs_of_earlier_visits(self) -> list[Log]:
        logs = []
        for path in [path for path in self.left_behind if self.view.status(path)]:
            self.left_behind.remove(path)
            self._strays.append(path)
            log = Log(path, 0, self.job.part, left_behind=True)
            with contextlib.suppress(OSError, Damaged):
                read_log(self.view, log, self.stretches.key(path))
                logs.append(log)
        return logs

    def _to_undo(self, listed: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
        own = self.job.part
        return [(n, part) for n, part in listed if n >= self.sequence and own in (0, part)]

    def _logs(self) -> tuple[list[Stretch], list[Log]]:
        """Those that this part is to undo, and their stretches."""
        part, listed = self.job.part, self.stretches.listed()
        first = self.stretches.plan(0) if part else None
        taken = set(first.logs) if first and first.claim_id == self.job.run.claim_id else set()
        later = (c.sequence for c in self.job.run.checkpoints if c.sequence >= self.sequence)
        troubles = [
            f"The log of checkpoint {n} is missing." for n in later if (n, part) not in listed
        ]
        logs: list[Log] = []
        stretches = [self.stretches.load(*key) for key in self._to_undo(listed)]
        for stretch in stretches:
            found = self._read(stretch, taken, logs)
            troubles += found if stretch.part == part else []
        self._refuse("not all that the job did to files after the checkpoint is known:", troubles)
        return stretches, logs

    def _read(self, stretch: Stretch, taken: set[bytes], logs: list[Log]) -> list[str]:
        """Adds to `logs`, and returns what is amiss."""
        troubles = [f"{stretch.gap}."] if stretch.gap else []
        for folder, path in zip(stretch.folders, self.stretches.folders(stretch), strict=True):
            log = Log(os.path.join(path, stretch.log.encode()), stretch.sequence, stretch.part)
            log.unsynced, log.unrecorded = stretch.unsynced, stretch.unrecorded
            try:
                if log.path not in taken:
                    read_log(self.view, log, self.stretches.key(log.path))
                    logs += [] if any(other.file == log.file for other in logs) else [log]
            except Damaged:
                troubles.append(f"The log {shown(log.path)} was altered.")
            except OSError as error:
                if isinstance(error, FileNotFoundError) and folder.local:
                    self.left_behind += [log.path] if stretch.part == self.job.part else []
                elif not (isinstance(error, FileNotFoundError) and stretch.gap):
                    troubles.append(f"The log {shown(log.path)} cannot be read: {error.strerror}.")
        return troubles

    def _refuse(self, what: str, lines: Sequence[str]) -> None:
        if lines and not self._accepts:
            cure = f"To go on with them as they are, and risk a wrong result, add {ACCEPT}."
            raise FilesChanged("\n".join([what, *few(lines)]), cure)
        if lines:
            self.notices.append("\n".join([f"going on by {ACCEPT}, although {what}", *few(lines)]))

    def _take_back(self, plan: UndoPlan) -> None:
        try:
            if plan.steps_done < STEPS:
                take_step(self.view, plan, forward=False)
            carry_out(self.view, plan, 0, self.stretches.save_plan)
            self.stretches.drop_plan()
            for folder in plan.work_folders:
                self.view.remove_tree(folder)
        except (OSError, RepriseError):  # The next restore finishes it.
            self.undone.is_needed = True

    def _use_up(self, plan: UndoPlan) -> None:
        for sequence, part in self.stretches.listed():
            if part == self.job.part and sequence > plan.sequence:
                with contextlib.suppress(RepriseError):
                    self.stretches.drop_logs(self.view, self.stretches.load(sequence, part))
                self.stretches.save(Stretch(sequence=sequence, part=part, abandoned=True))
        for log in plan.logs:
            remove_log(self.view, log, keep_empty=True)
        for folder in plan.work_folders:
            self.view.remove_tree(folder)
        if plan.logs:
            self.stretches.drop_plan()


def _named(path: bytes, tree: Tree) -> str:
    """The job may have renamed it since."""
    now = name.path if (name := tree.find(path)) else b""
    return f"{shown(now)} (formerly {shown(path)})" if now not in (b"", path) else shown(path)

"""What a run leaves in the agent's runtime folder, so that the next agent can take it over.

A new agent reads what an old worker wrote, so the files keep their names.

Nothing here is synced: it describes processes, which do not survive the node either.
"""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from reprise_agent.linux.credentials import User
from reprise_agent.linux.replace import replace_file
from reprise_core.linux.processes import Process
from reprise_proto.v1.apptainer_pb2 import JobContainer
from reprise_proto.v1.worker_pb2 import FailedSync, FailedSyncs, Outcome, ProcessId, Run


@dataclass(frozen=True)
class Journal:
    folder: Path

    def save_run(self, run: Run) -> None:
        self._write("run", run.SerializeToString())

    def run(self) -> Run:
        return Run.FromString(self._read("run"))

    def save_outcome(self, outcome: Outcome) -> None:
        self._write("outcome", outcome.SerializeToString())

    def outcome(self) -> Outcome:
        """Of the latest operation that came far enough to have one."""
        return Outcome.FromString(self._read("outcome"))

    def save_undo(self, step: str, text: str) -> None:
        """How to undo a step that is about to be taken. Empty once there is nothing to undo."""
        self._write(f"undo-{step}", text.encode())

    def undo(self, step: str) -> str:
        return self._read(f"undo-{step}").decode()

    def needs_undoing(self) -> bool:
        return any(path.stat().st_size for path in self.folder.glob("undo-*"))

    def save_stop(self, why: str) -> None:
        """Why the checkpoint in hand, or the next, is to end the job. Empty if it is not."""
        self._write("stop", why.encode())

    def stop(self) -> str:
        return self._read("stop").decode()

    def save_keeper(self, keeper: Process) -> None:
        """Of a restore that has no outcome yet."""
        self._write("keeper", identity_of(keeper).SerializeToString())

    def keeper(self) -> Process:
        return process_of(ProcessId.FromString(self._read("keeper")))

    def save_may_have_run(self, may_have_run: bool) -> None:
        """Whether a job that should be at rest may have run: in a stop, or in a failed restore."""
        self._write("astir", b"1" * may_have_run)

    def may_have_run(self) -> bool:
        return bool(self._read("astir"))

    def save_step_seen(self, moment: float) -> None:
        """When the job last ran Slurm's own srun, by the monotonic clock."""
        self._write("step-seen", b"%f" % moment)

    def step_seen(self) -> float:
        return float(self._read("step-seen") or "-inf")

    def save_failed_syncs(self, failed: list[FailedSync]) -> None:
        self._write("failed-syncs", FailedSyncs(files=failed).SerializeToString())

    def failed_syncs(self) -> list[FailedSync]:
        return list(FailedSyncs.FromString(self._read("failed-syncs")).files)

    def save_container(self, container: JobContainer) -> None:
        self._write(_container_name(container), container.SerializeToString())

    def drop_container(self, container: JobContainer) -> None:
        (self.folder / _container_name(container)).unlink(missing_ok=True)

    def containers(self) -> list[JobContainer]:
        found = (self._read(path.name) for path in self.folder.glob("container-" + "?" * 12))
        return list(map(JobContainer.FromString, filter(None, found)))

    @contextlib.contextmanager
    def locked(self) -> Iterator[int]:
        """Waits for any worker of an earlier agent. A worker holds the lock by its descriptor."""
        fd = os.open(self.folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX)
            yield fd
        finally:
            os.close(fd)

    def _write(self, name: str, data: bytes) -> None:
        replace_file(self.folder / name, data)

    def _read(self, name: str) -> bytes:
        try:
            return (self.folder / name).read_bytes()
        except FileNotFoundError:
            return b""


def _container_name(container: JobContainer) -> str:
    return f"container-{os.path.basename(container.root).decode()}"


def user_of(run: Run) -> User:
    bounds = run.container.bounds if run.HasField("container") else None
    return User(run.uid, run.gid, tuple(run.groups), bounds)


def process_of(identity: ProcessId) -> Process:
    return Process(identity.pid, identity.started)


def identity_of(process: Process) -> ProcessId:
    return ProcessId(pid=process.pid, started=process.started)

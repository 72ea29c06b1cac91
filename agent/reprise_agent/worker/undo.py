"""Putting right what a worker that died had begun. CRIU lets go of a job by itself."""

from reprise_agent.files.undo.recording import GATE
from reprise_agent.files.undo.table import table_of
from reprise_agent.worker.freezing import freezer
from reprise_agent.worker.task import Task


def undo(task: Task) -> None:
    with table_of(task.job.init, task.job.user) as table:
        if table:
            table.set_gate(False)
    task.job.journal.save_undo(GATE, "")
    try:
        task.peers.undo()  # First, since NCCL resumes over the link.
    finally:
        _thaw_gpus(task)


def _thaw_gpus(task: Task) -> None:
    try:
        task.gpus.thaw(task.job.journal.undo("gpu"), freezer(task.job, task.job.init))
    finally:
        task.journal_gpus("")

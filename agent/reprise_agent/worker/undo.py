"""Putting right what a worker that died had begun. CRIU lets go of a job by itself."""

from reprise_agent.worker.task import Task


def undo(task: Task) -> None:
    try:
        task.gpus.thaw(task.job.journal.undo("gpu"))
    finally:
        task.journal_gpus("")
        task.peers.undo()

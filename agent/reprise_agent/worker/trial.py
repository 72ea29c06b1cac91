"""A real dump that is thrown away, to learn early what a checkpoint would be refused for.

It reads no page of the job's memory, and leaves CUDA's state on its GPUs.
"""

import os
import threading

from reprise_agent.criu import channels
from reprise_agent.criu.images import FILES, Image
from reprise_agent.files.undo.recording import gate_closed
from reprise_agent.files.undo.table import table_of
from reprise_agent.gpu import leftovers
from reprise_agent.gpu.holders import find_holders
from reprise_agent.supplement import capture as supplement
from reprise_agent.worker.dumping import diagnosed, frozen, persist, refuse_unsafe
from reprise_agent.worker.task import Task
from reprise_proto.v1.criu_pb2 import File
from reprise_proto.v1.process_pb2 import ProcessState


def trial(task: Task) -> None:
    persist(lambda: _try(task))


def _try(task: Task) -> None:
    job = task.job
    refuse_unsafe(task)
    state, holders = (
        ProcessState(channels=channels.describe(job.init)),
        find_holders(job.init.tree()),
    )
    with (
        diagnosed(task),
        table_of(job.init, job.user) as table,
        gate_closed(job.journal, table),
        leftovers.blaming_latecomers(holders, job.init.tree),
        frozen(task, _Discard(), state, leftovers.dump_arguments(holders)) as dump,
    ):
        supplement.capture(
            job.init.tree(), Image.parse(dump.images[FILES], File).entries, dump, set()
        )


class _Discard:
    def __init__(self) -> None:
        self._bytes = 0
        self._abandoned = threading.Event()

    def add_stream(self, name: str, fd: int) -> None:
        threading.Thread(target=self._empty, args=[fd], daemon=True).start()

    def drain(self) -> None:
        pass

    def abandon(self) -> None:
        self._abandoned.set()

    def progress(self) -> int:
        return self._bytes

    def _empty(self, fd: int) -> None:
        with open(fd, "rb") as pipe, open(os.devnull, "wb") as nowhere:
            while not self._abandoned.is_set():
                if not (count := os.splice(pipe.fileno(), nowhere.fileno(), 1 << 20)):
                    return
                self._bytes += count

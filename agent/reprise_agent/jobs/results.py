"""Making a finished job's files durable, before its end is recorded and its checkpoints go.

After a loss of power it would otherwise count as finished, without its last results. Its
processes are gone, and with them the list of its files, so whole file systems are synced.
"""

import contextlib
import os

from reprise_agent.carried.view import view_of
from reprise_agent.linux import syscalls
from reprise_agent.store.background import Background
from reprise_agent.worker.journal import user_of
from reprise_proto.v1.worker_pb2 import Run

_SECONDS = 30


def flush_results(run: Run) -> None:
    Background(lambda: _flush(run)).wait(_SECONDS)


def _flush(run: Run) -> None:
    told = run.request.process
    beside = map(os.path.dirname, [*told.carry, *(output.path for output in told.outputs)])
    with view_of(run.shim.pid, user_of(run)) as view:
        for folder in {run.request.description.directory, *told.carry, *beside}:
            with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
                handle = view.do(os.open, view.at(folder), os.O_RDONLY | os.O_DIRECTORY)
                stack.callback(os.close, handle)
                syscalls.sync_file_system(handle)

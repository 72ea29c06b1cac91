"""Making a finished job's files durable, before its end is recorded and its checkpoints go.

After a loss of power it would otherwise count as finished, without its last results. Its
processes are gone, and with them the list of its files, so whole file systems are synced.
"""

import contextlib
import os
from collections.abc import Iterator

from reprise_agent.files.places import Places
from reprise_agent.files.view import View, view_of
from reprise_agent.files.written import Written, recently_written
from reprise_agent.job import Job
from reprise_agent.store.background import Background
from reprise_core.linux import syscalls
from reprise_proto.errors import RepriseError
from reprise_proto.v1.process_pb2 import SavedFile

_SECONDS = 30


def flush_results(job: Job) -> RepriseError | None:
    """Returns what has been lost."""
    flushing = Background(lambda: _flush(job))
    return flushing.result() if flushing.wait(_SECONDS) else None


def _flush(job: Job) -> RepriseError | None:
    told = job.run.request.process
    folders = {job.run.request.description.directory, *told.carry}
    outputs = [output.path for output in told.outputs]
    try:
        with view_of(job.shim.pid, job.user) as view:
            beside = map(os.path.dirname, [*told.carry, *outputs])
            failed = [path for path in {*folders, *beside} if not _synced(view, path)]
            # The failure may be another user's, so the job's own files are asked.
            suspects = [*outputs, *told.carry, *_changed(view, job, folders)] if failed else []
            Written(view, job.journal, (SavedFile(path=path) for path in suspects)).flush()
    except RepriseError as error:
        return error
    except OSError:  # The shim is gone.
        pass
    return None


def _synced(view: View, folder: bytes) -> bool:
    """Also if there is no such folder."""
    try:
        handle = view.do(os.open, view.at(folder), os.O_RDONLY | os.O_DIRECTORY)
    except OSError:
        return True
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        stack.callback(os.close, handle)
        syscalls.sync_file_system(handle)
        return True
    return False


def _changed(view: View, job: Job, folders: set[bytes]) -> Iterator[bytes]:
    nowhere = Places(frozenset(), frozenset(), (os.fsencode(job.run.request.job.store),))
    return recently_written(view, nowhere, folders, job.began_ns, _SECONDS / 2)

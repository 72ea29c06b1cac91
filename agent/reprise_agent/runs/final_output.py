"""What a finished job printed, for when a requeued script has emptied its file or its pipe."""

import os
from contextlib import suppress
from functools import partial

from google.protobuf.wrappers_pb2 import BytesValue

from reprise_agent.files import transcripts
from reprise_agent.files.shim_files import reopened
from reprise_agent.files.view import sample
from reprise_agent.history.history import OUTPUT
from reprise_agent.image.folder import JobFolder
from reprise_agent.job import Job
from reprise_agent.linux.credentials import User
from reprise_core.linux.processes import Process
from reprise_proto.errors import RepriseError
from reprise_proto.v1.process_pb2 import ProcessPolicy, Transcript
from reprise_proto.v1.record_pb2 import FinalOutputs

_INDEX = OUTPUT + "index"
_PIECE = 4 << 20


def keep(folder: JobFolder, job: Job) -> None:
    kept = FinalOutputs()
    for each in job.run.request.process.transcripts:
        output = kept.outputs.add(fd=each.fd, lost=True)
        with reopened(job.shim, job.user, each.fd, "rb") as file:
            if file:
                output.file_size = os.fstat(file.fileno()).st_size
                output.file_sample = sample(file.fileno(), output.file_size)
        with (
            suppress(RepriseError),
            reopened(job.shim, job.user, each.held_as, "rb", named=False) as file,
        ):
            if file and transcripts.is_whole(file):
                for piece in iter(partial(file.read, _PIECE), b""):
                    folder.put(f"{OUTPUT}{each.fd}-{output.pieces}", BytesValue(value=piece))
                    output.pieces += 1
                output.lost = False
    if any(output.pieces or output.lost for output in kept.outputs):
        folder.put(_INDEX, kept)


def give_back(folder: JobFolder, shim: Process, user: User, told: ProcessPolicy) -> bool:
    """Fills the transcripts that the shim is to print. False if its standard output is lost."""
    if not told.transcripts or "index" not in folder.list(OUTPUT):
        return True
    kept = {output.fd: output for output in folder.get(_INDEX, FinalOutputs, _PIECE).outputs}
    gone = [t for t in told.transcripts if t.fd in kept and _is_gone(shim, user, t, kept[t.fd])]
    if any(each.fd == 1 and kept[1].lost for each in gone):
        return False
    for each in (each for each in gone if not kept[each.fd].lost):
        paths = (f"{OUTPUT}{each.fd}-{number}" for number in range(kept[each.fd].pieces))
        pieces = (folder.get(path, BytesValue, 2 * _PIECE).value for path in paths)
        transcripts.fill(shim, user, each, pieces)
    return True


def _is_gone(shim: Process, user: User, stream: Transcript, kept: FinalOutputs.Output) -> bool:
    with reopened(shim, user, stream.fd, "rb") as file:
        if file is None:
            return stream.for_reader
        shorter = os.fstat(file.fileno()).st_size < kept.file_size
        return shorter or sample(file.fileno(), kept.file_size) != kept.file_sample

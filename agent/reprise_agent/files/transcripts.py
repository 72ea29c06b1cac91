"""The shim's transcripts of the job's output, which a checkpoint carries to the next shim."""

import os
import stat
from collections.abc import Iterable
from typing import BinaryIO

from reprise_agent.files.shim_files import reopened, write_at
from reprise_agent.image.reader import Reader
from reprise_agent.image.writer import Writer
from reprise_agent.job import Job
from reprise_agent.linux.credentials import User, acting_as
from reprise_core.linux.processes import Process
from reprise_proto.errors import RepriseError
from reprise_proto.v1.process_pb2 import ProcessState, Transcript


def is_whole(file: BinaryIO) -> bool:
    return not os.fstat(file.fileno()).st_mode & stat.S_IXUSR


def capture(job: Job, writer: Writer, state: ProcessState) -> None:
    for each in job.run.request.process.transcripts:
        with reopened(job.shim, job.user, each.held_as, "rb", named=False) as file:
            if file and is_whole(file):
                state.transcribed.append(each.fd)
                writer.add_file(_stream(each.fd), file.fileno(), os.fstat(file.fileno()).st_size)
            elif file and os.fstat(file.fileno()).st_size:
                state.too_long.append(each.fd)


def put_back(job: Job, reader: Reader) -> list[int]:
    """Returns the streams whose transcripts are whole again."""
    saved = reader.manifest.parts[0].process.transcribed
    own = reader.manifest.reason != "from"  # A copy of another job has output of its own.
    wanted = [t for t in job.run.request.process.transcripts if t.fd in saved or not own]
    for each in wanted:
        fill(job.shim, job.user, each, reader.read(_stream(each.fd)) if own else ())
    return [each.fd for each in wanted]


def held(reader: Reader, fd: int) -> str:
    """The image's stream, if it has one that is this job's own."""
    own = reader.manifest.reason != "from" and fd in reader.manifest.parts[0].process.transcribed
    return _stream(fd) if own else ""


def fill(
    shim: Process, user: User, transcript: Transcript, pieces: Iterable[bytes | memoryview]
) -> None:
    with reopened(shim, user, transcript.held_as, "wb", named=False) as file:
        if not file:
            raise RepriseError("the shim's transcript of the job's output is out of reach.")
        end = 0
        try:
            for piece in pieces:
                with acting_as(user):
                    end = write_at(file, end, piece)
        except OSError as error:
            what = f"cannot put the job's earlier output into /tmp: {error.strerror}."
            raise RepriseError(what, "Make room there.") from None


def _stream(fd: int) -> str:
    return f"reprise-transcript-{fd}"

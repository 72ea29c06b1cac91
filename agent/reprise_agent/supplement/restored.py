"""The supplement, at a restore: first as changes to the image, and then to the job."""

import contextlib

from reprise_agent.criu.images import Edited
from reprise_agent.image.reader import Reader
from reprise_agent.linux import injection
from reprise_agent.supplement import eventfds, proc_files, sockets
from reprise_agent.supplement.capture import STREAM
from reprise_core.linux import processes
from reprise_core.linux.processes import Process
from reprise_proto.errors import Again
from reprise_proto.v1.criu_pb2 import File
from reprise_proto.v1.supplement_pb2 import Supplement

_REMOVE = 0


class RestoredSupplement(contextlib.ExitStack):
    def __init__(self, reader: Reader) -> None:
        super().__init__()
        self.saved = Supplement.FromString(reader.read_bytes(STREAM) if reader.has(STREAM) else b"")
        self.inherited: dict[str, int] = {}
        """Descriptors for CRIU, by their keys."""
        self._reader = reader
        self._late: list[proc_files.Late] = []

    def edit(self, files: list[File], image: Edited) -> None:
        self.inherited = eventfds.replace(self.saved.semaphores, self._reader, files, image, self)
        self._late = proc_files.postpone(self._reader, files)

    def apply(self, init: Process) -> None:
        """While CRIU's hook holds the job."""
        outer = {processes.inner_pid(pid): pid for pid in init.tree()}
        try:
            sockets.restore(self.saved.sockets, outer)
            proc_files.open_late(self._late, outer)
            for segment in self.saved.removed_segments if injection.POSSIBLE else ():
                with injection.traced(init.pid) as process:
                    process.call(injection.SHMCTL, segment, _REMOVE, 0)
        except (OSError, KeyError) as error:
            raise Again(f"the job's sockets and files could not be completed: {error}.") from None

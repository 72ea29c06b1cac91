"""The supplement, at a restore: first as changes to the image, and then to the job."""

import contextlib

from reprise_agent.criu.images import Edited
from reprise_agent.image.reader import Reader
from reprise_agent.linux import injection
from reprise_agent.linux.pinning import by_inner_pid, pinned
from reprise_agent.supplement import cpu_time, eventfds, proc_files, ptys, sockets
from reprise_agent.supplement.capture import STREAM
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
        saved, known = self.saved, by_inner_pid(init)
        try:
            with pinned([*known.values()]):
                outer = {inner: process.pid for inner, process in known.items()}
                sockets.restore(saved.sockets, outer)
                ptys.restore(saved.ptys, outer)
                cpu_time.restore(saved.cpu_times, outer)
            proc_files.open_late(self._late, known)
            for segment in saved.removed_segments if injection.POSSIBLE else ():
                with injection.traced(init) as process:
                    process.call(injection.SHMCTL, segment, _REMOVE, 0)
        except (OSError, KeyError) as error:
            raise Again(f"the job's sockets and files could not be completed: {error}.") from None

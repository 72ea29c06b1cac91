"""Starting workers. One is kept loaded, since loading takes as long as writing 200 MB."""

import contextlib
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence

from reprise_proto.v1.agent_pb2 import Event
from reprise_proto.v1.worker_pb2 import WorkerRequest

_LONGEST_EVENT = 1 << 16


class _Worker:
    def __init__(self) -> None:
        self.link, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-I", "-m", "reprise_agent.worker"],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                cwd="/",
                start_new_session=True,
            )


class Workers:
    def __init__(self) -> None:
        self._spare: _Worker | None = None
        self._lock = threading.Lock()

    def warm_up(self) -> None:
        with self._lock:
            self._spare = self._spare or _Worker()

    def carry_out(
        self, request: WorkerRequest, descriptors: Sequence[int], on_event: Callable[[Event], None]
    ) -> int:
        """Returns the worker's exit status. Its outcome is in the run's journal."""
        with self._lock:
            worker, self._spare = self._spare, None
        if worker is None or worker.process.poll() is not None:
            worker = _Worker()
        with worker.link, contextlib.suppress(ConnectionError):
            socket.send_fds(worker.link, [request.SerializeToString()], descriptors)
            while message := worker.link.recv(_LONGEST_EVENT):
                on_event(Event.FromString(message))
        return worker.process.wait()

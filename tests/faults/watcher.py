"""The campaign's end of the tripwire."""

import contextlib
import socket
import struct
import threading
from collections import Counter

from tests.faults import tripwire


class Watcher:
    """Calls `on_step(step, pid)` while the process waits. A step's name says who takes it, and
    how often that has happened. `on_store()` may hold any call of the store, and answers it.
    """

    def __init__(self, host, on_step):
        self.steps, self.failed, self.errors = [], set(), []
        self.on_store = lambda: tripwire.GO_ON
        self._host, self._on_step = host, on_step
        self._counts, self._lock = Counter(), threading.Lock()
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._path = host.path(tripwire.SOCKET)
        self._listener.bind(str(self._path))
        self._path.chmod(0o666)
        self._listener.listen()
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._path.unlink()
        self._listener.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with self._listener, contextlib.suppress(OSError):
            while link := self._listener.accept()[0]:
                threading.Thread(target=self._serve, args=[link], daemon=True).start()

    def _serve(self, link):
        with link, contextlib.suppress(ConnectionError):
            pid = struct.unpack("i", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 4))[0]
            if not (said := link.recv(256).decode()):
                return
            if said == tripwire.FAILED_CALL:
                self.failed.add(pid)
                return
            if said != tripwire.OTHER_CALL:
                self._step(said, pid)
            link.send(self.on_store() if said.startswith("store:") else tripwire.GO_ON)

    def _step(self, said, pid):
        step = f"{'agent' if pid == self._host.agent.process.pid else 'worker'}: {said}"
        with self._lock:
            self._counts[step] += 1
            step += f" #{self._counts[step]}"
        self.take(step, pid)

    def take(self, step, pid):
        try:
            self._on_step(step, pid)
        except Exception as error:
            self.errors.append(error)
        self.steps.append(step)

"""Passing on what the agent has to tell about one run."""

import contextlib
import threading

from reprise_proto.errors import RepriseError
from reprise_proto.v1.agent_pb2 import Event, EventsRequest, RegisterRequest
from reprise_shim.connection import Connection
from reprise_shim.progress import Progress
from reprise_shim.voice import Voice

_LAST_WORDS_SECONDS = 2
_RETRY_SECONDS = 0.5


class Listener:
    def __init__(
        self, agent: Connection, request: RegisterRequest, over: threading.Event, say: Voice
    ) -> None:
        self._agent = agent
        self._request = request
        self._over = over
        self._say = say
        self._progress = Progress(say)
        self._restore = ""
        self._thread = threading.Thread(target=self._listen, daemon=True)
        self._thread.start()

    def follow_restore(self, operation_id: str) -> None:
        """With no id, it is over."""
        self._restore = operation_id
        self._progress.clear()

    def close(self) -> None:
        """Lets the agent's last notices through."""
        self._thread.join(_LAST_WORDS_SECONDS)
        self._progress.clear()

    def _listen(self) -> None:
        heard, request = 0.0, EventsRequest(run_id=self._request.run_id)
        while True:
            with contextlib.suppress(RepriseError, ValueError):  # The latter: the channel closed.
                replayed = heard
                for event in self._agent.client.events(request):
                    if event.time > replayed:
                        heard = event.time
                        self._hear(event)
                return
            if self._over.wait(_RETRY_SECONDS):
                return
            with contextlib.suppress(RepriseError):
                self._agent.revive()

    def _hear(self, event: Event) -> None:
        if event.kind == Event.KIND_PROGRESS:
            # A checkpoint after which the job goes on has no business in the job's output.
            if event.stopping:
                self._progress.show(f'saving "{event.name}"', event)
            elif self._restore and event.operation_id == self._restore:
                self._progress.show(f'restoring "{event.name}"', event)
        elif event.kind != Event.KIND_PHASE:
            self._progress.clear()
            if event.kind == Event.KIND_NOTICE:
                self._say(event.text)

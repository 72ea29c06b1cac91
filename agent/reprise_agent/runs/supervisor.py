"""The one thread that changes a run. All others post events to it, and read its latest state."""

import queue
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import Future

import structlog

from reprise_agent.journal import Journal
from reprise_agent.runs import messages as m
from reprise_agent.runs.state import State, step
from reprise_agent.runs.timers import Timer, Timers
from reprise_proto.errors import Cause, RepriseError
from reprise_proto.v1 import worker_pb2


class Supervisor:
    def __init__(self, entry: worker_pb2.Run, journal: Journal) -> None:
        self.state = State(entry, last_attempt=time.monotonic())
        self.timers = Timers()
        self.died = False
        self._journal = journal
        self._stop = journal.stop()
        self._inbox: queue.SimpleQueue[tuple[m.Event, Future[m.Answer | None]]] = (
            queue.SimpleQueue()
        )
        self._callers: dict[str, list[Future[m.Answer | None]]] = defaultdict(list)
        self._closed = False
        self._closing = threading.Lock()

    def start(
        self, perform: Callable[[m.Effect], None], due: Callable[[], Iterable[Timer]]
    ) -> None:
        """`perform` must not wait."""
        threading.Thread(target=self._supervise, args=(perform, due), daemon=True).start()

    def post(self, event: m.Event) -> "Future[m.Answer | None]":
        """Its result is a request's reply. For other events it says that they are journalled."""
        done: Future[m.Answer | None] = Future()
        with self._closing:
            self._inbox.put((event, done))
            if self._closed:
                self._dismiss()
        self.timers.wake()
        return done

    def close(self) -> None:
        self._closed = True
        self.timers.wake()

    def _supervise(
        self, perform: Callable[[m.Effect], None], due: Callable[[], Iterable[Timer]]
    ) -> None:
        try:
            while not self._closed:
                while not self._inbox.empty():
                    self._take(*self._inbox.get(), perform)
                self.timers.attend(due())
        except Exception:
            self.died = True
            structlog.get_logger().exception("supervisor died", journal=str(self._journal.folder))
        with self._closing:
            self._closed = True
            self._dismiss()

    def _take(
        self, event: m.Event, done: "Future[m.Answer | None]", perform: Callable[[m.Effect], None]
    ) -> None:
        key = event.id if isinstance(event, m.Request) else ""
        self._callers[key].append(done)
        state, effects = step(self.state, event, time.monotonic())
        # Observers hear first: the next agent tells them only what the journal does not show.
        for news in (effect for effect in effects if isinstance(effect, m.Observe)):
            perform(news)
        self._save(state)
        self.state = state
        for effect in effects:
            if isinstance(effect, m.Reply):
                self._answer(effect.id, effect.answer)
            elif not isinstance(effect, m.Observe):
                perform(effect)
        self._answer("", None)

    def _save(self, state: State) -> None:
        """The stop goes last, since a worker that finds it then looks for its deadline."""
        try:
            if state.entry is not self.state.entry:
                self._journal.save_run(state.entry)
            if (stop := state.stop.reason if state.stop else "") != self._stop:
                self._journal.save_stop(stop)
                self._stop = stop
        except OSError as error:  # Only the next agent, or a stop, is the worse for it.
            structlog.get_logger().error("not journalled", why=str(error))

    def _answer(self, key: str, answer: m.Answer | None) -> None:
        for caller in self._callers.pop(key, []):
            if isinstance(answer, RepriseError):
                caller.set_exception(answer)
            else:
                caller.set_result(answer)

    def _dismiss(self) -> None:
        while not self._inbox.empty():
            self._callers[""].append(self._inbox.get()[1])
        gone = RepriseError("the agent no longer has this run.", cause=Cause.ABORTED)
        for key in list(self._callers):
            self._answer(key, gone)

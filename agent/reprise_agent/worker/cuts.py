"""The steps of a checkpoint at which a job's parts must agree. A job on one node agrees at once.

Each part cuts its own link before it freezes, and none connects it again until all are frozen. So
no part's image holds the effect of a packet whose sending another's lacks.
"""

import contextlib
import time
from collections.abc import Iterator

from reprise_agent.group import overlay
from reprise_agent.group.barrier import (
    FAILED,
    JOINED,
    Barrier,
    latest_round,
    round_name,
    round_of,
    showing_life,
)
from reprise_agent.group.mailbox import Mailbox, about
from reprise_agent.image.writer import Writer
from reprise_agent.linux import namespaces
from reprise_agent.worker import job_network
from reprise_agent.worker.storage import mailbox_of, method_of
from reprise_agent.worker.task import Task
from reprise_proto.errors import RepriseError
from reprise_proto.v1.group_pb2 import GroupNote
from reprise_proto.v1.image_pb2 import Part

_UNDO = "meeting"


class Alone:
    def __init__(self, task: Task) -> None:
        self._task = task
        self.reason = task.order.checkpoint.reason

    def new_writer(self) -> Writer:
        task = self._task
        return task.history.held(task.run.claim_id).new_checkpoint(method_of(task.order))

    @contextlib.contextmanager
    def isolated(self) -> Iterator[None]:
        yield

    def await_frozen(self) -> None:
        """Files that the parts share are then at rest."""

    def stops(self) -> bool:
        """Asked once all is captured."""
        stop = self._task.journal.stop()
        self.reason = stop or self.reason
        return bool(stop)

    def commit(self, writer: Writer, part: Part) -> None:
        self._task.outcome.checkpoint.CopyFrom(writer.commit(part, self.reason, self._task.moved))


class Together(Alone):
    def __init__(self, task: Task, mailbox: Mailbox, barrier: Barrier) -> None:
        super().__init__(task)
        self._mailbox = mailbox
        self._barrier = barrier

    def new_writer(self) -> Writer:
        """Nobody freezes until all have come."""
        task, mailbox, barrier = self._task, self._mailbox, self._barrier
        stop = task.journal.stop()
        note = GroupNote(reason=stop or self.reason, stop=bool(stop))
        if task.run.HasField("evicted_by"):
            note.seconds_left = task.run.evicted_by - time.monotonic()
        if mailbox.index:
            barrier.reach(JOINED, note, task.order.heartbeat_seconds)
            first, claim = barrier.read(JOINED, 0), task.history.held(task.run.claim_id)
            return claim.join_checkpoint(first.sequence, mailbox.index, method_of(task.order))
        with contextlib.ExitStack() as undo:
            writer = undo.enter_context(super().new_writer())
            note.sequence = writer.sequence
            barrier.reach(JOINED, note, task.order.heartbeat_seconds)
            undo.pop_all()
        return writer

    @contextlib.contextmanager
    def isolated(self) -> Iterator[None]:
        with open(namespaces.opened(self._task.init.pid, "net")) as network:
            overlay.set_link(network.fileno(), False)
            try:
                yield
            finally:
                overlay.set_link(network.fileno(), True)

    def await_frozen(self) -> None:
        with self._task.phase("barrier"):
            self._barrier.reach("frozen")

    def stops(self) -> bool:
        """If any part is to stop."""
        stop = self._task.journal.stop()
        with self._task.phase("barrier"):
            if stop:
                self._barrier.post("stops", GroupNote(reason=stop))
            self._barrier.reach("captured")
            stopping = self._barrier.who("stops")
            reasons = {self._barrier.read("stops", part).reason for part in stopping}
        # An eviction's reason comes before that of a request, since it asks for a requeue.
        self.reason = min(reasons, key=lambda why: (why == "request", why), default=self.reason)
        return bool(reasons)

    def commit(self, writer: Writer, part: Part) -> None:
        task, mailbox, barrier = self._task, self._mailbox, self._barrier
        part.names.extend(job_network.own_names(task))
        if mailbox.index:
            barrier.post(
                "stored", GroupNote(part=writer.store_part(part, mailbox.index, task.moved))
            )
            barrier.wait("committed", {0})
            task.outcome.checkpoint.CopyFrom(barrier.read("committed", 0).checkpoint)
        else:
            summary = writer.commit(part, self.reason, task.moved, self._other_parts)
            task.outcome.checkpoint.CopyFrom(summary)
            barrier.post("committed", GroupNote(checkpoint=summary))
            with contextlib.suppress(RepriseError):  # The next checkpoint finds them too.
                mailbox.erase(lambda topic: 0 < round_of(topic) < round_of(f"{barrier.name}-any"))
        task.outcome.own_part.CopyFrom(writer.own_summary)

    def _other_parts(self) -> list[Part]:
        others = self._mailbox.everyone - {0}
        self._barrier.wait("stored", others)
        return [self._barrier.read("stored", part).part for part in sorted(others)]


@contextlib.contextmanager
def next_cut(task: Task) -> Iterator[Alone | None]:
    """None if the order was to join a checkpoint that is over by now."""
    if not task.run.request.HasField("group"):
        yield Alone(task)
        return
    mailbox, silence = mailbox_of(task.order), task.order.heartbeat_seconds
    number, waiting = latest_round(mailbox.look(), mailbox.index)
    if task.order.checkpoint.follows and not waiting:
        yield None
        return
    name = round_name(number if waiting else number + 1)
    task.journal.save_undo(_UNDO, name)
    try:
        with showing_life(mailbox, silence), Barrier(mailbox, name, silence) as barrier:
            yield Together(task, mailbox, barrier)
    finally:
        task.journal.save_undo(_UNDO, "")


def undo(task: Task) -> None:
    """After a worker has died."""
    if not (name := task.journal.undo(_UNDO)):
        return
    task.journal.save_undo(_UNDO, "")
    if task.init.alive():
        with open(namespaces.opened(task.init.pid, "net")) as network:
            overlay.set_link(network.fileno(), True)
    mailbox_of(task.order).post(f"{name}-{FAILED}", about(RepriseError("its worker died.")))

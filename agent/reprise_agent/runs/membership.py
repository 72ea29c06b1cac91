"""What an agent does for one part of a job on several nodes, between operations."""

import contextlib
import time

from reprise_agent.criu.program import Criu
from reprise_agent.group.barrier import JOINED, Pulses, latest_round, round_name
from reprise_agent.group.egress import find_egress
from reprise_agent.group.mailbox import ENDED, LOST, SEAT, Mailbox, Posted, about, listed
from reprise_agent.history.catalog import Catalog
from reprise_agent.history.history import History
from reprise_agent.linux.entry import namespace, privileged
from reprise_agent.runs.admission import check_container
from reprise_agent.runs.node import Caller
from reprise_core.linux import processes
from reprise_core.linux.processes import Process
from reprise_core.options.group import MOST_PARTS
from reprise_proto.errors import Again, Cause, RepriseError
from reprise_proto.units import format_duration
from reprise_proto.v1.agent_pb2 import RegisterRequest, ReleaseRequest, ReleaseResponse
from reprise_proto.v1.group_pb2 import GroupNote
from reprise_proto.v1.record_pb2 import JobRecord

_SLOWEST_POLL_SECONDS = 2.5
_NEWS_SECONDS = 2.0
"""A rank that fails because its peer was killed may do so before that is known."""


def check_part(request: RegisterRequest, caller: Caller, criu: Criu) -> None:
    member, shim, in_pod = request.group, caller.process.pid, bool(caller.container.id)
    # Outside a pod the agent starts the job, which would so escape it.
    filtered = processes.seccomp_filters(shim) > 0
    refusals = {
        f"it has from 2 to {MOST_PARTS} parts": not member.index < member.count <= MOST_PARTS,
        "it needs a site agent on each node": not privileged(),
        "it cannot use --notify or --from": request.source
        or request.description.scheduling.notify_signal,
        "it cannot run under a seccomp filter": filtered and not in_pod,
        "its pods cannot have hostNetwork": in_pod
        and namespace(shim, "net") == namespace(1, "net"),
    }
    for why in (why for why, applies in refusals.items() if applies):
        raise RepriseError(f'"{request.job.name}" spans several nodes, so {why}.')
    if not in_pod:
        find_egress(criu)


def check_size(record: JobRecord | None, request: RegisterRequest) -> None:
    """Of a job that is to be continued, or joined."""
    had = max(1, record.job.parts) if record else 0
    if had and had != max(1, request.group.count):
        raise RepriseError(
            f'"{request.job.name}" runs on {had} node{"s" * (had > 1)}, and this run has '
            f"{max(1, request.group.count)}.",
            "Give it as many as before, or start it from zero with --fresh.",
        )


def open_seats(mailbox: Mailbox, request: RegisterRequest) -> None:
    """For the first part, once it has claimed the job."""
    mailbox.erase(lambda _: False)
    mailbox.take_seat(GroupNote(ran_until=request.process.ran_until))


def take_seat(
    catalog: Catalog, request: RegisterRequest, shim: Process
) -> tuple[History, JobRecord]:
    """For any part but the first: waits until that has claimed the job, and all have come.

    A claim that is in force may be that of a run which has died. Its seats are taken, or some
    stay empty, and the new first part will replace it.
    """
    member, name = request.group, request.job.name
    began, missing = time.monotonic(), {0}
    seats: dict[str, _Seat] = {}
    while time.monotonic() - began < member.wait_seconds and shim.alive():
        history = catalog.open(name)
        record = history.read(lambda _: None) if history else None
        if history and record and record.state == JobRecord.RUNNING:
            check_size(record, request)
            check_container(record, request.description)
            if record.claim.id not in seats:
                mailbox = Mailbox(history.folder, record.claim.id, member)
                seats[record.claim.id] = _Seat(mailbox, record.claim.heartbeat_seconds)
            if not (missing := (seat := seats[record.claim.id]).missing()):
                request.process.ran_until = seat.mailbox.read(SEAT, 0).ran_until
                return history, record
        time.sleep(poll_seconds(member.count, time.monotonic() - began))
    raise RepriseError(
        f'{listed(missing)} of "{name}" did not come within '
        f"{format_duration(member.wait_seconds)}.",
        "Its checkpoints are kept. Start every part once, with the same --name and --store.",
        Cause.UNAVAILABLE,
    )


class _Seat:
    """This part's, under one claim."""

    def __init__(self, mailbox: Mailbox, heartbeat: float) -> None:
        self.mailbox = mailbox
        self._own = mailbox.take_seat()
        self._pulses = Pulses(mailbox, heartbeat)

    def missing(self) -> set[int]:
        """Whoever has the seat and is silent is declared lost, so that all parts begin anew."""
        mailbox, posted = self.mailbox, self.mailbox.look()
        if self._own:
            return mailbox.everyone - posted[SEAT]
        if not posted[LOST] and self._pulses.is_silent(mailbox.index):
            mailbox.post(LOST, about(RepriseError("its last run fell silent.")))
        return {0}


def poll_seconds(parts: int, quiet: float = 0) -> float:
    """The longer nothing has happened, the less often: at last, 50 listings a second in all."""
    return max(0.25, parts / 200, min(quiet / 10, max(_SLOWEST_POLL_SECONDS, parts / 50)))


def pending_round(mailbox: Mailbox, posted: Posted) -> tuple[int, GroupNote] | None:
    """The checkpoint that is waiting for this part, and what it asks for."""
    number, waiting = latest_round(posted, mailbox.index)
    asked = [mailbox.read(f"{round_name(number)}-{JOINED}", part) for part in waiting]
    return (number, max(asked, key=lambda note: note.stop)) if asked else None


def loss(mailbox: Mailbox, posted: Posted) -> RepriseError | None:
    """Again, if all are to go back to the last checkpoint by themselves."""
    for part in sorted(posted[LOST] - {mailbox.index}):
        return _without(mailbox, mailbox.trouble(LOST, part))
    return None


def await_loss(mailbox: Mailbox, heartbeat: float) -> RepriseError | None:
    """A failure is the job's own only if every other part has ended, or shows life after it."""
    pulses, news_by = Pulses(mailbox, heartbeat), time.monotonic() + _NEWS_SECONDS
    with contextlib.suppress(RepriseError):  # Then the job's own status stands.
        while not (found := loss(mailbox, posted := mailbox.look())):
            running = mailbox.everyone - posted[ENDED] - {mailbox.index}
            if silent := set(filter(pulses.is_silent, running - pulses.living)):
                how = f"{listed(silent)}, silent for {format_duration(heartbeat)}."
                return _without(mailbox, RepriseError(how))
            if not running or (running <= pulses.living and time.monotonic() > news_by):
                return None
            time.sleep(poll_seconds(len(mailbox.everyone)))
        return found
    return None


def _without(mailbox: Mailbox, told: RepriseError) -> RepriseError:
    return type(told)(
        f'"{mailbox.job}" cannot go on without {told.what}',
        "Its checkpoints are kept. Run all its parts again to continue it.",
        Cause.ABORTED,
    )


def leave(mailbox: Mailbox, ending: ReleaseResponse, request: ReleaseRequest) -> None:
    topic, why = LOST, RepriseError("it was killed, or never began.")
    if ending.ending == ReleaseResponse.ENDING_WRECKED:
        why = Again(ending.problem.what)
    elif ending.ending == ReleaseResponse.ENDING_STOPPED:
        why = RepriseError("it was stopped.")
    elif ending.ending == ReleaseResponse.ENDING_SUPERSEDED:
        return  # The others learn of it as this part did.
    elif request.HasField("exit_status") and not request.interrupted:
        topic, why = ENDED, RepriseError(f"it has ended, with status {request.exit_status}.")
    with contextlib.suppress(RepriseError):  # The others then find it absent.
        mailbox.post(topic, about(why))

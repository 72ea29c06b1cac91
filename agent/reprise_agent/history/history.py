"""One job's history, as anyone with its owner's rights and its key may use it."""

import copy
import os
import shlex
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

from reprise_agent.history import records, reports, requests
from reprise_agent.history.claim import Claim, Following
from reprise_agent.history.heartbeat import HEARTBEAT, last_beat, next_beat, write_beat
from reprise_agent.history.retention import expiry, stored
from reprise_agent.image.folder import JobFolder
from reprise_agent.image.keys import job_key_id
from reprise_agent.image.manifest import DAMAGED, PACKS, load_manifest
from reprise_agent.image.reader import Reader
from reprise_agent.store.protocol import Missing, Store, delete_all, read_whole
from reprise_proto.errors import Cause, RepriseError
from reprise_proto.summaries import whereabouts
from reprise_proto.units import format_duration
from reprise_proto.v1.record_pb2 import CheckpointSummary, JobDescription, JobRecord, Origin
from reprise_proto.v1.storage_pb2 import StoragePolicy

KEY = "key"
GROUP = "group/"
UNDO = "undo/"
OUTPUT = "output/"
PASSES = "passes/"
LARGEST_KEY = 4000

_LONGEST_BEAT = 5.0
_TRIES = 16


class History:
    def __init__(self, folder: JobFolder, wrapped_key: bytes) -> None:
        self.name = folder.name
        self.folder = folder
        self._wrapped_key = wrapped_key

    def read(self, say: Callable[[str], None]) -> JobRecord | None:
        """The job as it stands, or None if it never ran. `say` hears of damage worked around."""
        record = records.newest(self.folder, say)
        if record and record.attempt.sequence and not record.checkpoints:
            # Its commit may be a record that has vanished, and the job must not look new.
            records.adopt_checkpoints(self.folder, record)
        return record

    def known_damage(self, checkpoints: Iterable[CheckpointSummary]) -> list[RepriseError]:
        """What earlier readers have met in the packs of its checkpoints."""
        names, found = self.folder.list(PACKS), []
        marked = {name.removesuffix(DAMAGED) for name in names if name.endswith(DAMAGED)}
        for kept in checkpoints if marked else ():
            with suppress(RepriseError):  # Whoever opens the checkpoint hears of its manifest.
                parts = load_manifest(self.folder, kept.sequence).parts
                if used := marked & {pack.name for part in parts for pack in part.packs}:
                    what = f"checkpoint {kept.sequence} uses the damaged pack {min(used)}."
                    cure = "`reprise verify` tells whether it can still be restored."
                    found.append(RepriseError(what, cure, Cause.DATA_LOSS))
        return found

    def is_live(self, record: JobRecord) -> bool:
        """A guess that trusts the clocks, for display only."""
        if record.state != JobRecord.RUNNING:
            return False
        return time.time() - self._last_heard(record) < record.claim.heartbeat_seconds

    def last_alive(self, record: JobRecord) -> float:
        """The Unix time by which the record's run had ended, if it has."""
        if record.state != JobRecord.RUNNING:
            return record.updated
        return self._last_heard(record) + min(_LONGEST_BEAT, record.claim.heartbeat_seconds / 4)

    def wait_until_free(
        self, say: Callable[[str], None], cancelled: threading.Event | None = None
    ) -> JobRecord | None:
        """The record to claim from, once its claimant has let go or stayed silent."""
        record = self.read(say)
        if record is None or record.state != JobRecord.RUNNING:
            return record
        silence, number = record.claim.heartbeat_seconds, record.number
        say(
            f'"{self.name}" was last running on {record.claim.node}; '
            f"waiting up to {format_duration(silence)} to see whether it still is."
        )

        def over() -> bool:
            if cancelled and cancelled.is_set():
                raise RepriseError(f'gave up waiting for "{self.name}".', cause=Cause.ABORTED)
            return records.numbers(self.folder)[:1] != [number]

        beat = next_beat(self.folder.store, self.folder.key(HEARTBEAT), silence, over)
        if not beat and not over():
            return record
        record = self.read(say)
        if record and record.state == JobRecord.RUNNING:
            raise self._running(record)
        return record

    def claim(
        self,
        seen: JobRecord | None,
        job: JobDescription,
        node: str,
        heartbeat_seconds: float,
        keep_checkpoints: bool,
        policy: StoragePolicy | None = None,
        *,
        origin: Origin | None = None,
        failed: JobRecord | None = None,
    ) -> Claim:
        """Become the job's one copy, unless anything has happened to it since `seen`."""
        folder = self.folder
        self._probe()
        record = JobRecord(
            owner=folder.owner,
            name=self.name,
            job=job,
            state=JobRecord.RUNNING,
            claim=JobRecord.Claim(
                id=os.urandom(8).hex(), node=node, heartbeat_seconds=heartbeat_seconds
            ),
            runs=1,
            origin=seen.origin if seen and keep_checkpoints and seen.HasField("origin") else origin,
            failed=failed,
        )
        if seen:
            record.number, record.last_sequence = seen.number, seen.last_sequence
            if keep_checkpoints:
                record.runs += seen.runs
                record.checkpoints.extend(seen.checkpoints)
                record.policy.CopyFrom(seen.policy)
                record.checkpoints_taken = seen.checkpoints_taken
                record.checkpoint_seconds = seen.checkpoint_seconds
        record.policy.MergeFrom(policy or StoragePolicy())
        if not records.append(folder, record):
            # A request that had to be repeated loses to its own first try.
            winner = records.newest(folder)
            if winner and seen and _is_amended(seen, winner):
                (seen := copy.deepcopy(seen)).number = winner.number
                seen.policy.MergeFrom(winner.policy)
                terms = (node, heartbeat_seconds, keep_checkpoints, policy)
                return self.claim(seen, job, *terms, origin=origin, failed=failed)
            if winner is None or winner.claim.id != record.claim.id:
                raise self._running(winner)
        claim = Claim(folder, record.claim.id, self._was_removed, record)
        # The claim stands either way, and the first beat reports a store that has just failed.
        with suppress(RepriseError):
            self._sweep_drafts()
            if seen and seen.state == JobRecord.FINISHED:
                self._drop_output()
            write_beat(folder.store, folder.key(HEARTBEAT), record.claim)
            claim.collect()
        return claim

    def held(self, claim_id: str, part: int = 0) -> Claim:
        """A claim that another process made. Each use checks that it still stands."""
        return (Following if part else Claim)(self.folder, claim_id, self._was_removed)

    def expire(self) -> bool:
        """Drop the checkpoints if they are too old. A copy that claims the job first keeps them."""
        record = records.newest(self.folder)
        if record is None:
            return False
        if old := time.time() > expiry(record, self.last_alive(record)):
            self._drop_output()
        if due := old and bool(stored(record)):
            del record.checkpoints[:]
            record.ClearField("failed")
            record.ClearField("attempt")
            record.expired = True
            if record.state == JobRecord.RUNNING:
                record.state = JobRecord.INTERRUPTED
            if not records.append(self.folder, record):
                return False
        # Also what a job's last collection left, if it was killed.
        ended = record.state != JobRecord.RUNNING and not record.checkpoints
        if ended and self.folder.list(PACKS):
            self.held(record.claim.id).collect()
        return due

    def amend(self, *, pin: bool | None = None, orphaned: float | None = None) -> None:
        """What others than its claimant may change, also while it runs."""
        for _ in range(_TRIES):
            if (record := records.newest(self.folder)) is None:
                return
            before = copy.deepcopy(record)
            record.policy.MergeFrom(StoragePolicy(pin=pin))
            record.orphaned = record.orphaned if orphaned is None else orphaned
            if record == before or records.append(self.folder, record, touch=False):
                return
        raise RepriseError(f'the record of "{self.name}" keeps changing.', cause=Cause.UNAVAILABLE)

    def request_checkpoint(self, stop: bool) -> str:
        """Leave a request that the claimant finds at its next beat, and return its id."""
        record = records.newest(self.folder)
        if record is None or record.state != JobRecord.RUNNING:
            raise RepriseError(f'"{self.name}" is not running.', "`reprise ls` shows its state.")
        return requests.ask(self.folder, record, stop)

    def request_outcome(self, request_id: str) -> int | RepriseError | None:
        """The checkpoint's sequence, why there is none, or None while it is awaited."""
        record = records.newest(self.folder)
        if (outcome := requests.outcome(self.folder, request_id)) is not None:
            return outcome
        if record and requests.is_for(request_id, record.claim.id):
            if record.state == JobRecord.RUNNING:
                return None
            # A job that stops gives up its claim just before it answers.
            request = requests.asked(self.folder, request_id)
            newest = record.checkpoints[0].sequence if record.checkpoints else 0
            if request and record.state == JobRecord.STOPPED and newest > request.after:
                return newest
        return RepriseError(
            f'"{self.name}" ended before it was checkpointed.',
            "`reprise show` tells how.",
            Cause.ABORTED,
        )

    def withdraw(self, request_id: str) -> None:
        """Remove a request and its answer. A checkpoint that has begun goes on."""
        requests.withdraw(self.folder, request_id)

    def open_checkpoint(self, sequence: int, part: int = 0) -> Reader:
        return Reader(self.folder, sequence, part)

    def _last_heard(self, record: JobRecord) -> float:
        beat = last_beat(self.folder.store, self.folder.key(HEARTBEAT))
        return max(record.updated, beat.time if beat else 0)

    def _probe(self) -> None:
        """Creating the key again must fail. A store that overwrites it gets the same bytes."""
        if self._was_removed():
            raise RepriseError(f'"{self.name}" was just removed.', "Run it again.", Cause.ABORTED)
        if self.folder.store.create(self.folder.key(KEY), self._wrapped_key):
            raise RepriseError(
                f"the store {self.folder.store.location} overwrites a file that it is told to "
                "create only if absent, so it cannot keep two copies of a job apart.",
                "Name another with --store.",
            )

    def _was_removed(self) -> bool:
        """A store that is unmounted looks empty too, and that must not end a job.

        It can come or go between two calls, so the key must be missing before and after it is seen.
        """
        folder = self.folder
        for _ in range(2):
            with suppress(Missing):
                key = read_whole(folder.store, folder.key(KEY), LARGEST_KEY)
                return job_key_id(key) != job_key_id(self._wrapped_key)
            if f"{folder.owner}/" not in folder.store.list(""):
                raise RepriseError(
                    f"the store {folder.store.location} has vanished, or been emptied.",
                    "Check that its file system is mounted.",
                    Cause.UNAVAILABLE,
                )
        return True

    def _drop_output(self) -> None:
        delete_all(self.folder.store, self.folder.key(OUTPUT), self.folder.list(OUTPUT))

    def _sweep_drafts(self) -> None:
        """Only safe now, before this claim has writers of its own."""
        for place in ("", records.RECORDS, reports.RUNS, OUTPUT):
            self.folder.sweep_drafts(place)

    def _running(self, record: JobRecord | None) -> RepriseError:
        where = whereabouts(record.job, record.claim.node) if record else "another node"
        return RepriseError(
            f'"{self.name}" is already running on {where}.',
            f"Choose another --name, or stop it: {stop_command(self.folder.store, self.name)}",
            Cause.ALREADY_EXISTS,
        )


def _is_amended(seen: JobRecord, newest: JobRecord) -> bool:
    """And otherwise the same."""
    return newest.number > seen.number and newest.updated == seen.updated


def stop_command(store: Store, name: str) -> str:
    return shlex.join(["reprise", "checkpoint", name, "--stop", "--store", store.location])

"""Whether a job's claimant is alive.

Nodes' clocks differ, so a heartbeat is alive when it is seen to change. It is not sealed: removing
a job must respect it even without the job's key, and forging it only delays its own owner.
"""

import os
import time
from collections.abc import Callable

from google.protobuf.message import DecodeError

from reprise_agent.store.protocol import Store, read_whole
from reprise_proto.errors import Cause, RepriseError
from reprise_proto.v1.record_pb2 import JobRecord, StoredHeartbeat

HEARTBEAT = "heartbeat"

CLOCK_SKEW = 600.0
"""A heartbeat that is overdue by more than this need not be watched to be called silent."""

_LONGEST_POLL = 0.25


def write_beat(store: Store, key: str, claim: JobRecord.Claim) -> None:
    beat = StoredHeartbeat(claim=claim, time=time.time(), nonce=os.urandom(8))
    store.put(key, [beat.SerializeToString()])


def last_beat(store: Store, key: str) -> StoredHeartbeat | None:
    try:
        return StoredHeartbeat.FromString(read_whole(store, key, 4000))
    except DecodeError:
        return None
    except RepriseError as error:
        if error.cause in (Cause.NOT_FOUND, Cause.DATA_LOSS):
            return None
        raise


def next_beat(
    store: Store, key: str, seconds: float, over: Callable[[], bool] = lambda: False
) -> StoredHeartbeat | None:
    """The first beat within `seconds`, unless `over` says sooner that none is of interest."""
    first = last_beat(store, key) or StoredHeartbeat()
    deadline = time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0:
        time.sleep(min(left, _LONGEST_POLL, seconds / 10))
        if over():
            break
        if (beat := last_beat(store, key)) and beat.nonce != first.nonce:
            return beat
    return None

"""When to checkpoint. Times are seconds on any one clock."""

import math
from collections.abc import Sequence

from reprise_proto.v1.record_pb2 import CheckpointSummary

_UNMEASURED_RATE = 200e6
_MEASURABLE_BYTES = 64 << 20
"""A smaller image tells more about start-up costs than about the store."""
_OVERHEAD_SECONDS = 1.0
_SAFETY = 1.5
_MEAN_TIME_TO_FAILURE = 8 * 3600.0
_SHORTEST_AUTO = 300.0


def predicted_seconds(memory: int, earlier: Sequence[CheckpointSummary], cap: float) -> float:
    """`earlier` is newest first. It knows of GPU memory and files, which `memory` leaves out."""
    size, rate = memory, _UNMEASURED_RATE
    if earlier:
        last = earlier[0]
        size = max(size, last.logical_bytes)
        seconds = sum(phase.seconds for phase in last.phases)
        if last.logical_bytes >= _MEASURABLE_BYTES and seconds > 0:
            rate = last.logical_bytes / seconds
    return _OVERHEAD_SECONDS + size / min(rate, cap or math.inf)


def latest_start(began: float, deadline: float, predicted: float, grace: float) -> float:
    """A quarter of every run is left to the job, or a short limit would requeue it for ever."""
    length = max(0.0, deadline - began)
    lead = max(_SAFETY * predicted, min(grace, length / 2))
    return deadline - min(lead, 0.75 * length)


def auto_interval(predicted: float) -> float:
    """Young's interval, which balances the cost of checkpoints against the work a crash loses."""
    return max(_SHORTEST_AUTO, math.sqrt(2 * predicted * _MEAN_TIME_TO_FAILURE))


def retry_delay(failures: int) -> float:
    """Each attempt freezes the job, so one that keeps failing is tried less and less."""
    return min(600.0, 2.0 ** min(failures, 10))

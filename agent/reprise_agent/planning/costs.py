"""What a checkpoint will cost, judging by those before it.

Reading memory and writing to the store overlap, so the slower of the two sets the time. A sample
gives only a lower bound on each speed; the best bounds give the model its shape, and the worst
recent miss scales it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from reprise_proto.v1.pacing_pb2 import Experience

_UNMEASURED_RATE = 200e6
_UNMEASURED_GPU_RATE = 2e9
_MEASURABLE_BYTES = 32 << 20
"""A smaller image tells more about start-up costs than about the store."""
_OVERHEAD_SECONDS = 1.0
_RECENT = 3


class Cost(NamedTuple):
    bytes: int
    """To be written."""
    setup: float
    """Seconds before and after the transfer, the GPU's among them."""
    unpaced: float
    """Seconds of transfer, with the node and the store to itself."""
    transfer: float
    """The same under the job's limits."""

    @property
    def seconds(self) -> float:
        return self.setup + self.transfer


@dataclass(frozen=True)
class Speeds:
    overhead: float
    scan: float
    write: float
    gpu: float
    measured: bool

    @classmethod
    def of(cls, samples: Sequence[Experience.Sample], overlaps: bool) -> "Speeds":
        """A job whose GPU memory `overlaps` with the store waits less for it than another would."""
        samples = [sample for sample in samples if sample.seconds > 0]
        large = [s for s in samples if s.logical_bytes >= _MEASURABLE_BYTES]
        small = [s.seconds for s in samples if s.logical_bytes < _MEASURABLE_BYTES and not s.held]
        writes = [s for s in large if s.written_bytes >= _MEASURABLE_BYTES]
        write = max((s.written_bytes / s.seconds for s in writes), default=0.0)
        if all(s.held for s in writes):
            write = max(write, _UNMEASURED_RATE)
        scan = max([write, *(s.logical_bytes / s.seconds for s in large)])
        misses = [
            (s.seconds - _OVERHEAD_SECONDS) / max(s.logical_bytes / scan, s.written_bytes / write)
            for s in large
            if not s.held
        ]
        miss = max([1.0, *misses[-_RECENT:]])
        gpu = [
            s.gpu_bytes / s.gpu_seconds
            for s in samples
            if s.gpu_bytes >= _MEASURABLE_BYTES and s.gpu_seconds > 0 and s.overlapped <= overlaps
        ]
        return cls(
            overhead=max([_OVERHEAD_SECONDS, *small[-_RECENT:]]),
            scan=scan / miss,
            write=write / miss,
            gpu=min(gpu[-_RECENT:], default=_UNMEASURED_GPU_RATE),
            measured=bool(writes),
        )

    def cost(self, size: int, written: float, gpu_bytes: int, cap: float) -> Cost:
        unpaced = max(size / self.scan, written / self.write)
        setup = self.overhead + gpu_bytes / self.gpu
        return Cost(int(written), setup, unpaced, max(unpaced, written / cap))


class Change(NamedTuple):
    """A job's last checkpoint: `written` of its `size` bytes were new after `seconds` of work."""

    size: int
    written: int
    seconds: float


def bytes_to_write(size: int, last: Change | None, seconds: float) -> tuple[float, float]:
    """The likely figure and a cautious one, `seconds` after the last checkpoint.

    A shorter wait is not taken to change less: many jobs rewrite the same memory every second.
    """
    if last is None:
        return size, size
    changed = last.written * max(1.0, seconds / max(last.seconds, 1.0))
    likely = min(size, changed + max(0, size - last.size))
    return likely, min(size, 2 * likely + size / 10)

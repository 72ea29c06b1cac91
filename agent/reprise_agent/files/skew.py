"""How a file system's time stamps differ from this node's clock.

A file server stamps files by a clock of its own, and some keep only whole seconds.
"""

from dataclasses import dataclass

_SECOND = 1_000_000_000
TICK_NS = _SECOND // 20
"""Even a local file system stamps by a clock that is this much coarser."""


@dataclass(frozen=True)
class Skew:
    """A file that is changed at some moment is stamped between these two after it."""

    least_ns: int = -TICK_NS
    most_ns: int = TICK_NS

    @classmethod
    def measured(cls, before_ns: int, stamp_ns: int, after_ns: int) -> "Skew":
        """From the stamp of a file that was made between the two readings of our clock."""
        step = TICK_NS + (0 if stamp_ns % _SECOND else _SECOND)
        return cls(stamp_ns - after_ns - step, stamp_ns - before_ns + step)

    def may_be_after(self, stamp_ns: int, moment_ns: int) -> bool:
        return stamp_ns >= moment_ns + self.least_ns

    def is_after(self, stamp_ns: int, moment_ns: int) -> bool:
        return stamp_ns > moment_ns + self.most_ns

"""Room in host memory for the job's GPU memory, which the driver copies into the job's own RAM."""

import contextlib
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from reprise_agent.linux.memory_limits import Limit, available_memory, memory_limits
from reprise_proto.errors import Cause, RepriseError
from reprise_proto.units import format_size


def with_margin(size: int) -> int:
    """The processes that call the driver, and CRIU, are charged to the job too."""
    return size + size // 20 + (128 << 20)


def limits_of(pids: Iterable[int]) -> list[Limit]:
    return list(dict.fromkeys(limit for pid in pids for limit in memory_limits(pid)))


def left_for(pid: int) -> int:
    """What that process and its children could still take."""
    left = (limit.size - limit.held() for limit in memory_limits(pid))
    return max(0, min([available_memory(), *left]))


def own_limits(limits: Sequence[Limit]) -> list[Limit]:
    """The tightest of each kind. A wider one further out is shared with other jobs."""
    return [
        limit
        for limit in limits
        if limit.size == min(other.size for other in limits if other.file.name == limit.file.name)
    ]


def shortage(
    who: str, needed: int, limits: Sequence[Limit], *, may_raise: bool
) -> RepriseError | None:
    """Why that much more would not fit, even with the job's own limits raised if they may be."""
    what = f"{who} needs {format_size(needed)} of host memory to move its GPU memory"
    fixed = [limit for limit in limits if not (may_raise and limit in own_limits(limits))]
    for limit in sorted(fixed, key=lambda limit: limit.size):
        if (held := limit.held()) + needed > limit.size:
            return RepriseError(
                f"{what}, and its limit of {format_size(limit.size)} leaves "
                f"{format_size(max(0, limit.size - held))}.",
                f"Ask for --mem={math.ceil((held + needed) / 2**30)}G or more"
                + ("." if may_raise else ", or have the site set gpu-memory-headroom = true."),
                Cause.RESOURCE_EXHAUSTED,
            )
    if needed > (available := available_memory()):
        return RepriseError(
            f"{what}, and this node has {format_size(available)} available.",
            f"Use a node with more memory, and add {math.ceil(needed / 2**30)}G to --mem.",
            Cause.RESOURCE_EXHAUSTED,
        )
    return None


def raise_limits(limits: Sequence[Limit], extra: int) -> None:
    for limit in reversed(limits):
        try:
            limit.file.write_text(str(limit.size + extra))
        except OSError as error:
            raise RepriseError(
                f"cannot raise the job's memory limit in {limit.file}: {error.strerror}.",
                f"Only a site agent can. Add {math.ceil(extra / 2**30)}G to --mem.",
                Cause.PERMISSION_DENIED,
            ) from None


def lower_limits(sizes: Mapping[str, int]) -> dict[str, int]:
    """Puts limits back. Returns those that the job still exceeds: lowering them would kill it."""
    left = dict(sizes)
    for file, size in sizes.items():
        limit = Limit(Path(file), size)
        with contextlib.suppress(OSError):  # The cgroup is gone, or the kernel says it is too full.
            if limit.held() <= size:
                limit.file.write_text(str(size))
                del left[file]
    return {file: size for file, size in left.items() if Path(file).exists()}

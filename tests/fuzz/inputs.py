"""Inputs that are nearly right, and the one thing asked of every parser."""

import contextlib
import os
import signal

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from reprise_proto.errors import RepriseError

_CPU_SECONDS = 3
_ODD = [b"\0", b"\xff", b"\n", b"\r", b"\x1c", b" ", b"-", b"\xc2\xb2", b"\xff\xff\xff\x7f", b"'"]
_NUMBERS = [b"0", b"9" * 12, b"9" * 5000]


def examples(count):
    """FUZZ_FACTOR=50 makes a longer search."""
    checks = list(HealthCheck)
    return settings(
        derandomize=True,
        database=None,
        deadline=None,
        max_examples=count * int(os.environ.get("FUZZ_FACTOR", "1")),
        suppress_health_check=checks,
    )


@st.composite
def mutated(draw, *samples):
    """One of the samples, with up to three stretches replaced, repeated or cut off."""
    data = draw(st.sampled_from(samples))
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(data)))
        end = start + draw(st.sampled_from([0, 1, 1, 4, len(data)]))
        repeated = data[start : start + 8] * 3000
        new = draw(st.sampled_from([*_ODD, *_NUMBERS, repeated]) | st.binary(max_size=4))
        data = data[:start] + new + data[end:]
    return data


def mutated_text(*samples):
    encoded = (sample.encode() for sample in samples)
    return mutated(*encoded).map(lambda data: data.decode(errors="surrogateescape"))


@contextlib.contextmanager
def result_or_refusal(*refusals):
    """Soon. The limit is on CPU time, which a busy machine does not stretch."""

    def give_up(*_):
        raise AssertionError(f"it took over {_CPU_SECONDS} s")

    signal.signal(signal.SIGVTALRM, give_up)
    signal.setitimer(signal.ITIMER_VIRTUAL, _CPU_SECONDS)
    try:
        with contextlib.suppress(RepriseError, *refusals):
            yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)

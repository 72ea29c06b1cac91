"""One process's GPU memory is stored or read while the driver copies another's."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reprise_agent.gpu.addresses import without
from testbed import wait_until
from tests.gpu.bench import Streams, both_back_ends

pytestmark = pytest.mark.gpu

JOB = "--ranks=2", "--megabytes=16", "--full"
RANGES = (
    st.sets(st.integers(0, 40)).map(sorted).map(lambda at: [*zip(at[::2], at[1::2], strict=False)])
)


@both_back_ends
def test_both_ways(start, node, gpus_on, undisturbed):
    class Watching(Streams):
        def store_ahead(self, fd, offset, size):
            super().store_ahead(fd, offset, size)
            node.mend()

        def fill_staged(self, pid, *, frozen):
            assert frozen
            if pid == state.cuda_pids[1]:
                wait_until(lambda: "restore" in [c.name for c in node.calls()], 30, "the first")

    job, gpus, image = start(node, *JOB), gpus_on(node, copy=30), Watching()
    node.fault("checkpoint", "hang", process="rank1")
    state = job.evict(gpus, node, sink=image)
    assert max(map(len, image.values())) >= 15 << 20  # The start may lie in an older heap.
    assert [each.pid for each in state.staged] == state.cuda_pids
    job.restore(gpus, node, state, {}, image)
    assert job.finish() == undisturbed(*JOB)


@settings(derandomize=True, deadline=None)
@given(RANGES, RANGES)
def test_what_was_mapped_meanwhile(after, before):
    def addresses(ranges):
        return [at for start, end in ranges for at in range(start, end)]

    assert addresses(without(after, before)) == sorted({*addresses(after)} - {*addresses(before)})

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

from reprise_agent.pacing import Paced


class FakeTime:
    """A clock, and a store that notes when each transfer was made."""

    location = "fake"

    def __init__(self, rate, seconds_per_byte=0.0):
        self.now, self.moved, self.seconds_per_byte = 0.0, [], seconds_per_byte
        self.paced = Paced(self, rate, clock=lambda: self.now, sleep=self.sleep)

    def sleep(self, seconds):
        self.now += seconds

    def put(self, key, buffers):
        for buffer in buffers:
            self.get(key, 0, buffer)

    def get(self, key, offset, into):
        self.moved.append((self.now, len(into)))
        self.sleep(len(into) * self.seconds_per_byte)
        return len(into)

    def busiest_second(self):
        starts = [start for start, _ in self.moved]
        return max(sum(n for at, n in self.moved if start <= at < start + 1) for start in starts)


@pytest.mark.parametrize("rate", [1e5, 1e6, 1e7])
@pytest.mark.parametrize("direction", ["put", "get"])
def test_the_cap_holds_in_every_second_even_after_idling(rate, direction):
    time, buffer = FakeTime(rate), memoryview(bytearray(int(4 * rate)))
    time.sleep(1000)
    for _ in range(5):
        time.paced.put("k", [buffer]) if direction == "put" else time.paced.get("k", 0, buffer)
    assert time.now - 1000 == pytest.approx(20, rel=0.01)
    assert time.busiest_second() <= 1.15 * rate


def test_the_stores_own_time_counts_towards_the_wait():
    time = FakeTime(1e6, seconds_per_byte=0.8e-6)
    time.paced.put("k", [bytes(20_000_000)])
    assert time.now == pytest.approx(20, rel=0.01)


def test_a_buckets_packs_are_paid_for_one_after_another_and_records_pass_them():
    class Bucket:
        location = "s3://bucket"

        def put(self, key, buffers):
            for _ in buffers:
                slices.append(key)
                if key != "record":
                    paced.put("record", [b"x"])

    slices, paced = [], Paced(Bucket(), 1e6)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda key: paced.put(key, [bytes(50_000)] * 2), "abcd"))
    turns = [key for key, _ in itertools.groupby(key for key in slices if key != "record")]
    assert sorted(turns) == list("abcd")

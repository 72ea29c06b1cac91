import contextlib
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reprise_proto.units import format_duration, format_size, parse_duration, parse_rate, parse_size

quick = settings(derandomize=True, database=None, deadline=None, max_examples=100)


@pytest.mark.parametrize(
    ("parse", "text", "expected"),
    [
        (parse_duration, "30s", 30),
        (parse_duration, "1.5h", 5400),
        (parse_duration, "1H 30M", 5400),
        (parse_duration, "7d", 604800),
        (parse_duration, "500ms", 0.5),
        (parse_duration, " 2\N{NO-BREAK SPACE}Hours ", 7200),
        (parse_duration, "90", 90),
        (parse_duration, "36:00:05", 129605),
        (parse_duration, "1-02:03:04", 93784),
        (parse_duration, "2-12", 216000),
        (parse_size, "4096", 4096),
        (parse_size, "1.1GB", 1_100_000_000),
        (parse_size, "2Gi", 2**31),
        (parse_rate, "200MB/s", 2e8),
        (parse_rate, "200 mb/s", 2e8),
        (parse_rate, "200M", 2e8),
        (parse_rate, "200MBps", 2e8),
        (parse_rate, "1GiB/s", 2**30),
        (parse_rate, "8Gbit/s", 1e9),
        (parse_rate, "8 Gbps", 1e9),
    ],
)
def test_reads(parse, text, expected):
    assert parse(text) == expected


@pytest.mark.parametrize(
    ("parse", "text", "why"),
    [
        (parse_duration, "10:30", "10h30m or 10m30s"),
        (parse_duration, "1,5h", "comma"),
        (parse_duration, "1h30", "30 needs a unit"),
        (parse_duration, "1m1h", "large to small"),
        (parse_duration, "1:75:00", "below 60"),
        (parse_duration, "3 months", "not a unit"),
        (parse_duration, "-5s", "negative"),
        (parse_duration, "NaN", "finite"),
        (parse_duration, "inf", "finite"),
        (parse_duration, "1e999", "ten years"),
        (parse_duration, "", "empty"),
        (parse_duration, "soon", "such as 30s"),
        (parse_size, "1e99GB", "larger"),
        (parse_size, "5MB/s", "a size"),
        (parse_rate, "10Gb/s", "bits or bytes"),
        (parse_rate, "10GBPS", "bits or bytes"),
        (parse_rate, "1GB/h", "a rate"),
    ],
)
def test_refuses_with_the_reason(parse, text, why):
    with pytest.raises(ValueError, match=why):
        parse(text)


def test_formats():
    durations = [format_duration(s) for s in (0, 0.25, 2.54, 59.99, 90, 3599.9, 5400, 90000)]
    assert durations == ["0s", "250ms", "2.5s", "1m", "1m30s", "1h", "1h30m", "1d1h"]
    assert [format_size(n) for n in (0, 999, 999_999, 1.7e9)] == ["0 B", "999 B", "1 MB", "1.7 GB"]


@quick
@given(st.floats(0, 1e8))
def test_a_formatted_duration_reads_back(seconds):
    assert parse_duration(format_duration(seconds)) == pytest.approx(seconds, rel=0.05, abs=0.001)


@quick
@given(st.integers(0, 10**18))
def test_a_formatted_size_reads_back(size):
    assert parse_size(format_size(size)) == pytest.approx(size, rel=0.006)


@quick
@given(st.text() | st.text("0123456789.:-+e hmsdGMiBbp/"))
def test_any_text_is_a_finite_amount_or_a_value_error(text):
    for parse in (parse_duration, parse_size, parse_rate):
        with contextlib.suppress(ValueError):
            assert 0 <= parse(text) < math.inf

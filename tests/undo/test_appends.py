"""Finding the job's lines in a log that a power cut or a full quota has damaged."""

import zlib
from types import SimpleNamespace

import pytest

from reprise_agent.files.undo.appends import Append, appends_of, locate
from reprise_agent.files.undo.records import Kind

OLD, LINES = b"old\n", [b"the same line, again and again\n"] * 60


@pytest.mark.parametrize(("start", "end"), [(4, 1864), (4, 512), (512, 1024), (1024, 1864)])
def test_lost_sectors_go_with_the_lines_that_they_were_of(start, end):
    log, appends = bytearray(OLD), []
    for line in LINES:
        appends.append(Append(len(log), len(line), line[:16], zlib.crc32(line)))
        log += line
    log[start:end] = bytes(end - start)
    log += b"another's line\n"
    found = locate(appends, lambda at, size: bytes(log[at : at + size]), len(log), len(OLD))
    assert found == [(append.offset, append.offset + append.size) for append in appends]


def appended(offset, line, failed=False):
    record = {"offset": len(OLD) + offset, "data": line[:16], "check": zlib.crc32(line)}
    made = [SimpleNamespace(kind=Kind.APPENDED, size=len(line), **record)]
    return made + [SimpleNamespace(kind=Kind.SHORTENED, size=0, **record)] * failed


ONE, TWO, THEIRS = b"one\n", b"second\n", b"another's line\n"
FAILURES = {
    "it is there": ([(0, ONE), (4, TWO, True)], ONE + TWO, b""),
    "it is there, like the one before": ([(0, ONE), (4, ONE, True)], ONE + ONE, b""),
    "it is there, before another's": ([(0, TWO, True)], TWO + THEIRS, THEIRS),
    "it is in the place of a lost one": ([(0, ONE), (4, TWO, True)], TWO, b""),
    "it is there, and was written again": ([(0, ONE, True), (4, ONE)], ONE + ONE, b""),
    "it is not there": ([(0, ONE), (4, TWO, True)], ONE + THEIRS, THEIRS),
    "another has written its like": ([(0, ONE, True)], THEIRS + ONE, THEIRS + ONE),
    "only the second try is there": ([(0, ONE, True), (0, ONE)], ONE + ONE, ONE),
    "very many are not there": ([(0, ONE, True)] * 1000, THEIRS, THEIRS),
}


@pytest.mark.parametrize("case", FAILURES)
def test_an_append_that_failed_is_taken_out_if_it_is_there(case):
    writes, written, left = FAILURES[case]
    log = bytearray(OLD + written)
    appends = appends_of(record for write in writes for record in appended(*write))
    found = locate(appends, lambda at, size: bytes(log[at : at + size]), len(log), len(OLD))
    for start, end in reversed(found):
        del log[start:end]
    assert log == OLD + left

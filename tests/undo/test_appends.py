"""Finding the job's lines in a log that a power cut has left with zeros."""

import zlib

import pytest

from reprise_agent.files.undo.appends import Append, locate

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

"""Mapped files, recorded from real processes and compared after real changes."""

import os
import shutil
import struct
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
from blake3 import blake3

from reprise_agent.compat.files import file_misfits
from reprise_agent.compat.fingerprint import mapped_files
from reprise_agent.compat.misfit import describe
from reprise_agent.linux.credentials import User
from reprise_proto.v1.node_pb2 import Fingerprint

ME = User.current()
NOBODY = User(65534, 65534, ())
JOB = """
import mmap, sys
ways = {"private": mmap.ACCESS_COPY, "shared": mmap.ACCESS_WRITE, "watched": mmap.ACCESS_READ}
held = []
for way, path in zip(sys.argv[1::2], sys.argv[2::2]):
    with open(path, "rb" if way == "watched" else "r+b") as file:
        held.append(mmap.mmap(file.fileno(), 0, access=ways[way]))
print("ready", flush=True)
sys.stdin.read()
"""


@pytest.fixture
def folder():
    """Unlike tmp_path, other users can enter it."""
    with tempfile.TemporaryDirectory() as name:
        os.chmod(name, 0o755)
        yield Path(name).resolve()


@pytest.fixture
def start():
    with ExitStack() as jobs:

        def start(*mappings, wrapper=()):
            command = [*wrapper, sys.executable, "-IS", "-c", JOB, *mappings]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            job = jobs.enter_context(subprocess.Popen(command, **pipes))
            assert job.stdout.readline() == b"ready\n"
            return job.pid

        yield start


@pytest.fixture
def record(start, folder):
    def record(path, owner=ME):
        files = mapped_files([start("private", path)], owner)
        return Fingerprint(mapped_files=below(folder, files))

    return record


def below(folder, files):
    return [file for file in files if file.path.startswith(bytes(folder))]


def write(path, content=b"data"):
    path.write_bytes(content)
    path.chmod(0o644)
    return path


def library(path, build_id):
    command = ["gcc", "-shared", "-xc", "-", f"-Wl,--build-id={build_id}", "-o", path]
    subprocess.run(command, input=b"int answer = 42;", check=True)
    return path


def rules(misfits):
    return [misfit.rule for misfit in misfits]


def test_a_process_fits_the_files_that_it_runs_on(start):
    files = mapped_files([start(), start()], ME)
    paths = [file.path for file in files]
    assert paths == sorted(set(paths))
    assert os.fsencode(os.path.realpath(sys.executable)) in paths
    assert file_misfits(Fingerprint(mapped_files=files), ME) == []


@pytest.mark.parametrize("build_id", ["sha1", "none"])
def test_another_nodes_copy_fits(record, folder, build_id):
    path = library(folder / "lib.so", build_id)
    saved = record(path)
    assert bool(saved.mapped_files[0].build_id) == (build_id != "none")
    copy = shutil.copy(path, folder / "copy")
    os.utime(copy, (0, 0))
    os.replace(copy, path)
    assert file_misfits(saved, ME) == []


def test_a_rebuilt_library_of_the_same_size_is_refused(record, folder):
    saved = record(library(folder / "lib.so", "0x0123456789"))
    library(folder / "lib.so", "0xabcdefabcd")
    [misfit] = file_misfits(saved, ME)
    assert misfit.difference == f"{folder}/lib.so had build id 0123456789, and has abcdefabcd here"


@pytest.mark.parametrize(
    ("change", "broken"),
    [
        (lambda path: write(path, b"dada"), ["file-content"]),
        (lambda path: write(path, b"longer").chmod(0o755), ["file-content"]),
        (lambda path: path.unlink(), ["file-present"]),
        (lambda path: (path.unlink(), os.mkfifo(path)), ["file-present"]),
        (lambda path: (path.unlink(), path.mkdir()), ["file-present"]),
        (lambda path: (path.unlink(), path.symlink_to("/dev/zero")), ["file-present"]),
        (lambda path: (path.unlink(), path.symlink_to(path)), ["file-present"]),
    ],
)
def test_a_changed_file_is_named(record, folder, change, broken):
    saved = record(write(folder / "table"))
    change(folder / "table")
    found = file_misfits(saved, ME)
    assert rules(found) == broken
    assert f"{folder}/table" in describe(found)


def test_a_huge_file_is_sampled_as_the_manifest_format_says(record, folder):
    path = write(folder / "weights", b"head")
    os.truncate(path, 256 << 20)
    saved = record(path)
    assert saved.mapped_files[0].sample_hash == blake3(b"head".ljust(64 << 10, b"\0")).digest(16)
    with path.open("r+b") as file:
        file.seek(-1, os.SEEK_END)
        file.write(b"!")
    assert rules(file_misfits(saved, ME)) == ["file-content"]


def test_deleted_and_shared_files_are_left_out(start, folder):
    kept, gone, log, both, watched = (write(folder / name) for name in "abcde")
    first = start("private", kept, "private", gone, "shared", log, "private", both)
    second = start("shared", both, "watched", watched)
    gone.unlink()
    files = below(folder, mapped_files([first, second], ME))
    assert [file.path for file in files] == [bytes(kept)]


@pytest.mark.parametrize("name", [b"it's  here ", b"a\nb", rb"a\012b", b"caf\xe9", b"a\rb"])
def test_any_name_is_kept_exactly_and_shown_on_one_line(record, folder, name):
    path = write(folder / os.fsdecode(name))
    saved = record(path)
    assert [file.path for file in saved.mapped_files] == [bytes(path)]
    assert file_misfits(saved, ME) == []
    path.unlink()
    assert file_misfits(saved, ME)[0].difference.isprintable()


@pytest.mark.parametrize(
    ("table", "notes", "length"), [(2**64 - 1, 0, 0), (64, 2**64 - 1, 9), (64, 120, 2**64 - 1)]
)
def test_a_damaged_elf_file_is_hashed(record, folder, table, notes, length):
    header = b"\x7fELF\x02\x01".ljust(32, b"\0") + struct.pack("<Q16xH6x", table, 1)
    segment = struct.pack("<I4xQ16xQ8xQ", 4, notes, length, 4)
    saved = record(write(folder / "bad.so", header + segment + b"\xff" * 5000))
    assert saved.mapped_files[0].sample_hash


def test_files_are_read_with_the_owners_rights(record, folder):
    (folder / "inner").mkdir()
    (folder / "inner").chmod(0o755)
    path = write(folder / "inner/table")
    saved = record(path, NOBODY)
    assert file_misfits(saved, NOBODY) == []
    (folder / "inner").chmod(0o700)
    assert "Permission denied" in describe(file_misfits(saved, NOBODY))
    assert not record(path, NOBODY).mapped_files


def test_a_job_with_its_own_mounts_is_seen_through_them(start, folder):
    script = 'mount -t tmpfs own "$0" && echo inside > "$0/table" && exec "$@"'
    write(folder / "table", b"outside of it")
    pid = start("private", folder / "table", wrapper=["unshare", "-m", "sh", "-c", script, folder])
    saved = Fingerprint(mapped_files=below(folder, mapped_files([pid], ME)))
    assert file_misfits(saved, ME, root=Path(f"/proc/{pid}/root")) == []
    assert "file-content" in rules(file_misfits(saved, ME))

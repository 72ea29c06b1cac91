"""Whether the files that a checkpoint has mapped are still the same ones."""

import os
from collections.abc import Iterator
from pathlib import Path

from reprise_agent.compat.identity import identify, opened
from reprise_agent.compat.misfit import Misfit
from reprise_agent.linux.attribute_cache import Revalidator
from reprise_agent.linux.credentials import User, acting_as, confined_to
from reprise_proto.v1.node_pb2 import Fingerprint, MappedFile

REASONS = {
    "file-present": "The image leaves out what the job can map again from its files.",
    "file-content": "The job's memory holds addresses and data from the old file: put it back.",
}


def file_misfits(saved: Fingerprint, owner: User, root: Path = Path("/")) -> list[Misfit]:
    """For a job that will have mounts of its own, `root` is /proc/PID/root of a process there."""
    with opened(bytes(root), os.O_PATH) as folder, acting_as(owner):
        cache = Revalidator(folder)
        with confined_to(folder):
            for file in saved.mapped_files:
                cache.revalidate(file.path.lstrip(b"/"))
        return [
            Misfit(rule, f"{_printable(file.path)} {difference}", REASONS[rule])
            for file in saved.mapped_files
            for rule, difference in _differences(file, folder)
        ]


def _differences(saved: MappedFile, root: int) -> Iterator[tuple[str, str]]:
    try:
        here = identify(root, saved.path)
    except (FileNotFoundError, NotADirectoryError):
        yield "file-present", "is missing"
        return
    except OSError as error:
        yield "file-present", f"cannot be read: {error.strerror}"
        return
    if here.size_bytes != saved.size_bytes:
        yield "file-content", f"had {saved.size_bytes} bytes, and has {here.size_bytes} here"
    elif saved.build_id and here.build_id != saved.build_id:
        now = here.build_id.hex() or "none"
        yield "file-content", f"had build id {saved.build_id.hex()}, and has {now} here"
    elif saved.sample_hash and here.sample_hash != saved.sample_hash:
        yield "file-content", "has other contents here"


def _printable(path: bytes) -> str:
    """On one line and in valid UTF-8, as protobuf demands of a message."""
    text = path.decode(errors="backslashreplace")
    return text if text.isprintable() else repr(text)

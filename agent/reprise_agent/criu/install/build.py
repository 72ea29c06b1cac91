"""A private CRIU: one relocatable folder with the program, its libraries and their loader.

It brings its own libc, so it runs on any distribution. It holds only plain files, all listed
in its manifest, so an archive of it can be unpacked without trusting a path or a link.
"""

import hashlib
import json
import platform
import re
from dataclasses import asdict, dataclass
from pathlib import Path

from reprise_agent.criu.program import Criu

MANIFEST = "criu.json"
PROGRAM = "criu"
EGRESS = "slirp4netns"
"""Not CRIU's, but a job on several nodes needs a newer one than most systems have.

It lies among the libraries, where an older agent that is still running allows any name.
"""
LIBRARIES = "lib"
LICENSES = "licenses"

_FORMAT = 1
_FILE_NAME = re.compile(rf"{PROGRAM}|(?:{LIBRARIES}|{LICENSES})/\w[\w.+-]{{0,100}}", re.ASCII)


@dataclass(frozen=True)
class Manifest:
    version: tuple[int, ...]
    machine: str
    loader: str
    files: dict[str, str]
    """Each file's SHA-256, by its path in the build."""

    @classmethod
    def parse(cls, data: bytes) -> "Manifest":
        """Raises ValueError for anything but a well-formed manifest of this format."""
        match json.loads(data):
            case {
                "format": int(number),
                "version": list(version),
                "machine": str(machine),
                "loader": str(loader),
                "files": dict(files),
            } if (
                number == _FORMAT
                and all(isinstance(part, int) for part in version)
                and all(_FILE_NAME.fullmatch(name) for name in files)
                and {PROGRAM, loader} <= files.keys()
            ):
                return cls(tuple(version), machine, loader, files)
        raise ValueError(f"{MANIFEST} is not one that this version of Reprise wrote")

    @classmethod
    def read(cls, build: Path) -> "Manifest":
        return cls.parse((build / MANIFEST).read_bytes())

    @classmethod
    def describe(cls, build: Path, version: tuple[int, ...], loader: str) -> "Manifest":
        paths = sorted(path for path in build.rglob("*") if path.is_file())
        files = {str(path.relative_to(build)): _digest(path) for path in paths}
        return cls(version, platform.machine(), loader, files)

    def write(self, build: Path) -> None:
        (build / MANIFEST).write_text(json.dumps({"format": _FORMAT, **asdict(self)}, indent=1))

    def damaged_files(self, build: Path) -> list[str]:
        return [
            name
            for name, digest in self.files.items()
            if not (build / name).is_file() or _digest(build / name) != digest
        ]

    def criu(self, build: Path, home: Path) -> Criu:
        return Criu(command(build, self.loader), home, self.version)


def command(build: Path, loader: str) -> tuple[str, ...]:
    return str(build / loader), "--library-path", str(build / LIBRARIES), str(build / PROGRAM)


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()

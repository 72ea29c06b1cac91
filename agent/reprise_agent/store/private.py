"""Files that hold an agent's secrets."""

import os
import stat
from contextlib import suppress
from pathlib import Path

from reprise_proto.errors import Cause, RepriseError

_LARGEST = 1 << 20


def read_private(path: Path, what: str) -> bytes:
    """Raises FileNotFoundError, since that means something else to every caller."""
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            status = os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode):
                raise RepriseError(f"{what} {path} is not a regular file.", "Put the file there.")
            if status.st_mode & 0o077 or status.st_uid != os.geteuid():
                raise RepriseError(
                    f"other users can read or change {what} {path}, which is secret.",
                    f"Run: chown {os.geteuid()} {path} && chmod 600 {path}",
                    Cause.PERMISSION_DENIED,
                )
            return file.read(_LARGEST)
    except FileNotFoundError:
        raise
    except OSError as error:
        raise RepriseError(
            f"cannot read {what} {path}: {error.strerror}.",
            "Only the agent's user may read it. Under a site, run this command as root.",
        ) from None


def write_private(path: Path, text: str, *, replace: bool) -> None:
    """Whole or not at all. Without `replace`, a file that exists is left as it is."""
    path.parent.mkdir(mode=0o755, parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.urandom(6).hex()}")
    file = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        with open(file, "w") as output:
            print(text, file=output, flush=True)
            os.fsync(file)
        with suppress(FileExistsError):
            (os.rename if replace else os.link)(draft, path)
    finally:
        draft.unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)

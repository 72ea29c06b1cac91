"""The name of a job that was given none."""

import hashlib
import os
import re
from collections.abc import Sequence

from reprise_shim.scheduler import Allocation


def default_name(command: Sequence[str], directory: bytes, allocation: Allocation | None) -> str:
    """Readable, and the same whenever the same job runs. Stored jobs depend on every detail."""
    place = allocation.identity.encode() if allocation else directory
    digest = hashlib.blake2s(b"\0".join([place, *map(os.fsencode, command)]), digest_size=4)
    program = re.sub(r"[^A-Za-z0-9._-]", "_", os.path.basename(command[0]))[:40].lstrip(".-")
    return f"{allocation.label if allocation else program or 'job'}-{digest.hexdigest()}"

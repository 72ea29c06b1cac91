"""Replacing a file in the agent's runtime folder, which nothing needs to survive a power cut."""

import os
from pathlib import Path


def replace_file(path: Path, data: bytes) -> None:
    """A reader finds the old contents or the new. The draft's name begins with a dot."""
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    draft.write_bytes(data)
    draft.replace(path)

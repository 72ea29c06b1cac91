"""Reprise's folders in the user's home, by the XDG base directory rules."""

import os
from pathlib import Path


def config_folder() -> Path:
    return _folder("XDG_CONFIG_HOME", "~/.config")


def data_folder() -> Path:
    return _folder("XDG_DATA_HOME", "~/.local/share")


def state_folder() -> Path:
    return _folder("XDG_STATE_HOME", "~/.local/state")


def _folder(variable: str, default: str) -> Path:
    base = os.environ.get(variable, "")
    return Path(base if os.path.isabs(base) else os.path.expanduser(default), "reprise")


def scratch_folder(uid: int) -> Path:
    """Not under $TMPDIR or $XDG_RUNTIME_DIR, which differ between a user's shells and jobs."""
    return Path(f"/tmp/reprise-{uid}")

"""Where the static program is. Its source, and the roles that it plays, are in `native/`."""

from pathlib import Path

NATIVE = Path(__file__).with_name("reprise-native")

CONTROL_FD = 3
STATUS_FD = 4
TO_GROUP = 0x80
"""Added to a signal's number, asks init to send it to the job's process group."""

"""Where the static program is. Its source, and the roles that it plays, are in `native/`."""

from importlib.util import find_spec
from pathlib import Path

_AGENT = find_spec("reprise_agent")
assert _AGENT
NATIVE = Path(str(_AGENT.origin)).parent / "linux/reprise-native"
"""It stays there: a worker that was loaded before an upgrade starts it by that path."""
UNDO_LIBRARY = Path(__file__).with_name("undo.so")
NCCL_GATE = Path(__file__).with_name("nccl.so")
"""Both are built only for an architecture that the undo log knows."""

CONTROL_FD = 3
STATUS_FD = 4
PID_FD = 5
"""Only until init has said who it is."""
TABLE_FD, LIBRARY_FD, GATE_FD = 5, 6, 9
TO_GROUP = 0x80
"""Added to a signal's number, asks init to send it to the job's process group."""

"""What evicting a pod would cost, in a form that stays true while the job runs on."""

import json
import math


def loss_text(seconds: float, unsaved_since: float | None) -> str:
    """`unsaved_since` is set if an eviction would leave no time for a checkpoint.

    The seconds are rounded, since each change is a write to the API server.
    """
    since = None if unsaved_since is None else int(unsaved_since)
    return json.dumps({"seconds": float(f"{math.ceil(seconds):.2g}"), "unsaved_since": since})


def seconds_lost(text: str | None, now: float) -> float:
    """Infinite if the annotation is missing or is not one of ours."""
    try:
        loss = json.loads(text or "")
        since = loss["unsaved_since"]
        lost = float(loss["seconds"]) + (0.0 if since is None else max(0.0, now - float(since)))
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
        return math.inf
    return lost if lost >= 0 else math.inf

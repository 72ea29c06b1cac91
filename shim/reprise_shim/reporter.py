"""Reprise's own messages. They go to stderr, since stdout is the job's alone."""

import contextlib
import json
import os
from collections.abc import Callable
from dataclasses import dataclass, field

from reprise_shim.relay import write_all


@dataclass(frozen=True)
class Reporter:
    as_json: bool = False
    """One object a line, each beginning `{"reprise": `, which tells it from the job's lines."""
    followers: list[Callable[[str, str], None]] = field(default_factory=list)
    """Each is given every event and its text too."""

    def __call__(self, text: str, event: str = "notice", **facts: object) -> None:
        for follower in self.followers:
            follower(event, text)
        if self.as_json:
            line = json.dumps({"reprise": event, "text": text, **facts})
        elif text:
            line = "reprise: " + text.replace("\n", "\n  ")
        else:
            return
        with contextlib.suppress(OSError):  # Nobody listens, which is no reason to end a job.
            write_all(2, os.fsencode(line + "\n"))

"""Running each check by itself, against the clock, and reporting it as soon as it ends."""

import json
import signal
import textwrap
import time
import traceback

from reprise_proto.errors import RepriseError

_SHORTEST_CHECK = 10
_LONGEST_REASON = 1200


class Failed(Exception):
    pass


LIMIT = 100
"""Seconds for one check, so that one that hangs leaves time for the others."""


class CannotRun(Exception):
    pass


class Late(BaseException):
    """Not an Exception, so that the code under test cannot take it for an error of its own."""


def _ring(*_):
    raise Late


class Report:
    def __init__(self, file, deadline):
        self.checks = {}
        self._file = file
        self._deadline = deadline
        signal.signal(signal.SIGALRM, _ring)

    @property
    def seconds_left(self):
        return self._deadline - time.monotonic()

    def run(self, name, check, limit, excuse=""):
        """`check` yields (label, finding). With an `excuse` it is tried, but cannot fail."""
        started, found = time.monotonic(), {}
        status, reason = self._attempt(check, limit, found)
        if len(reason) > _LONGEST_REASON:
            reason = f"{reason[: _LONGEST_REASON // 2]} [...] {reason[-_LONGEST_REASON // 2 :]}"
        if status == "failed" and excuse:
            status, reason = "could not run", f"{excuse}\nTried all the same: {reason}"
        seconds = round(time.monotonic() - started, 1)
        self.checks[name] = {"status": status, "reason": reason, "seconds": seconds, "found": found}
        self._file.write_text(json.dumps(self.checks, indent=2))
        lines = [*(f"{label}: {_in_words(value)}" for label, value in found.items()), reason]
        print(f"{name}: {status.upper()} ({seconds:g} s)")
        print(textwrap.indent("\n".join(lines).rstrip(), "    "), flush=True)

    def conclude(self):
        """The exit status."""
        statuses = [check["status"] for check in self.checks.values()]
        kinds = ("passed", "failed", "could not run")
        print(", ".join(f"{statuses.count(kind)} {kind}" for kind in kinds), f"({self._file})")
        return 1 if "failed" in statuses else 2 if "could not run" in statuses else 0

    def _attempt(self, check, limit, found):
        allowed = min(limit, self.seconds_left)
        if allowed < _SHORTEST_CHECK:
            return "could not run", "No time was left. Run it with --only."
        try:
            signal.setitimer(signal.ITIMER_REAL, allowed)
            try:
                found.update(check)
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0)
        except CannotRun as error:
            return "could not run", str(error)
        except (Failed, RepriseError) as error:
            return "failed", str(error)
        except Late as error:
            frames = traceback.extract_tb(error.__traceback__)
            where = " > ".join(frame.name for frame in frames[1:-1])
            status = "failed" if allowed == limit else "could not run"
            return status, f"Its {allowed:.0f} s ran out in {where}."
        except Exception:
            return "failed", traceback.format_exc()
        return "passed", ""


def _in_words(value):
    if isinstance(value, dict):
        return ", ".join(f"{key} {_in_words(each)}" for key, each in value.items()) or "none"
    if isinstance(value, list):
        return ", ".join(map(_in_words, value)) or "none"
    return f"{value:.2f}" if isinstance(value, float) else str(value)

"""What an agent and its workers cost, and how figures are shown."""

import statistics
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil


class AgentMeter:
    """Watches the agent and its workers, but not CRIU or the job."""

    def __init__(self, pid):
        self.peak_bytes = 0
        self._pid = pid
        threading.Thread(target=self._watch, daemon=True).start()

    def idle_share(self, seconds):
        """Of one core."""
        before = self._cpu_seconds()
        time.sleep(seconds)
        after = self._cpu_seconds()
        return sum(used - before.get(pid, 0) for pid, used in after.items()) / seconds

    def _cpu_seconds(self):
        """From each process's own clock, since /proc counts in ticks of 10 ms."""
        return {pid: time.clock_gettime(~pid << 3 | 2) for pid in self._pids()}

    def _pids(self):
        pids = [self._pid]
        for children in Path(f"/proc/{self._pid}/task").glob("*/children"):
            with suppress(OSError):
                for pid in children.read_text().split():
                    if b"reprise_agent.worker" in Path(f"/proc/{pid}/cmdline").read_bytes():
                        pids.append(int(pid))
        return pids

    def _watch(self):
        while True:
            with suppress(OSError, psutil.Error):
                resident = sum(psutil.Process(pid).memory_info().rss for pid in self._pids())
                self.peak_bytes = max(self.peak_bytes, resident)
            time.sleep(0.1)


def spread(values, unit):
    middle = statistics.median(values)
    return f"{middle:.4g} {unit} ({min(values):.4g} to {max(values):.4g})"


def compare(what, ours, baseline, unit, must=None):
    """One row: medians with their ranges, and the ratio of the medians."""
    ratio = statistics.median(ours) / statistics.median(baseline)
    verdict = "" if must is None else f"at most {must:g}: {'met' if ratio <= must else 'MISSED'}"
    row(what, spread(ours, unit), spread(baseline, unit), f"{ratio:.3f}", verdict)


def row(*cells):
    print("|", " | ".join(cells), "|", flush=True)

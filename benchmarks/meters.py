"""What an agent and its workers cost, and how figures are shown."""

import ctypes
import signal
import statistics
import subprocess
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

IN_ACCESS = 1
TICK = 0.01
"""No kernel's own is longer."""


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


class ThreadMeter:
    """The CPU time of each thread below a process, looked at often enough to see it end."""

    MULTIPLIED = ("encoder", "upload", "copier", "fill")

    def __init__(self, pid):
        self._root = psutil.Process(pid)

    def busiest(self, action):
        """The seconds and name of the busiest thread of which more cores would not bring more."""
        before = self._look()
        last = dict(before)
        with ThreadPoolExecutor(1) as pool:
            running = pool.submit(action)
            while wait([running], 0.03).not_done:
                last |= self._look()
        running.result()
        return max(
            (used - before.get(thread, [0])[0], name)
            for thread, (used, name) in last.items()
            if name not in self.MULTIPLIED
        )

    def _look(self):
        found = {}
        for process in self._root.children(recursive=True):
            with suppress(OSError, psutil.Error):
                is_worker = "reprise_agent.worker" in process.cmdline()
                for thread, user, system in process.threads():
                    name = Path(f"/proc/{thread}/comm").read_text().strip()
                    name = "worker" if is_worker and name == process.name() else name
                    found[thread] = user + system, name
        return found


def gil_seconds(action):
    """The CPU time for which this process's threads hold the GIL, sampled."""
    with tempfile.NamedTemporaryFile(suffix=".so") as library:
        source = Path(__file__).with_name("gil.c")
        subprocess.run(["gcc", "-shared", "-fPIC", source, "-o", library.name], check=True)
        sampler = ctypes.CDLL(library.name)
    held = ctypes.c_long.in_dll(sampler, "held")
    before = held.value
    sampler.count()
    signal.setitimer(signal.ITIMER_PROF, TICK, TICK)
    action()
    signal.setitimer(signal.ITIMER_PROF, 0)
    return (held.value - before) * TICK


@contextmanager
def first_read(folder):
    """Gives a list, which afterwards has the seconds until a file in that folder was first read."""
    libc, seconds, began = ctypes.CDLL(None), [], time.monotonic()
    with open(libc.inotify_init(), "rb", buffering=0) as events:
        libc.inotify_add_watch(events.fileno(), bytes(folder), IN_ACCESS)

        def watch():
            while events.read(4096)[12:16] == bytes(4):  # The folder's own events have no name.
                pass
            seconds.append(time.monotonic() - began)

        (watcher := threading.Thread(target=watch, daemon=True)).start()
        yield seconds
        watcher.join()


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

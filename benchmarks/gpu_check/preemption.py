"""Whether a restored process's kernel still gives way to another process on its GPU."""

import contextlib
import subprocess
import time

from outcomes import CannotRun

CYCLES = 600_000_000
"""A third of a second. The driver reports a fault if it cannot preempt for several."""


class Spinner(subprocess.Popen):
    def __init__(self, machine):
        argv = [machine.python, machine.work / "spinner.py"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        super().__init__(argv, bufsize=0, env=machine.env, **pipes)

    def __exit__(self, *details):
        self.kill()
        super().__exit__(*details)

    def launch(self, cycles):
        with contextlib.suppress(BrokenPipeError):
            self.stdin.write(b"%d\n" % cycles)
        if not self.stdout.readline():
            raise CannotRun("PyTorch runs no kernels here.")
        return self

    def milliseconds(self):
        return 1000 * float(self.stdout.readline())


def preemption(machine):
    with Spinner(machine) as spinner, Spinner(machine) as neighbour:

        def race():
            spinner.launch(CYCLES)
            time.sleep(0.03)
            short = neighbour.launch(1).milliseconds()
            return {"a long kernel": spinner.milliseconds(), "another process's short one": short}

        race()  # The first launch loads the kernel.
        yield "ms before a restore", race()
        machine.cuda(spinner.pid, "lock", "checkpoint", "restore", "unlock")
        yield "ms after it", race()

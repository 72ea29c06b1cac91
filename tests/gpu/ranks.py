"""The stand-in's random NCCL programs, on the bench or at a desk."""

import re

from reprise_core.linux.native import NCCL_GATE
from testbed import wait_until
from tests.desk import PATIENCE
from tests.gpu.bench import Job

SUSPENDS = {"STANDIN_NCCL": "23007"}
"""An NCCL that can suspend a communicator."""


def steps_in(output):
    return len(re.findall(r"^step \d+: \w+\n", output, re.MULTILINE))


def results(folder):
    return {path.name: path.read_text() for path in folder.glob("result-*")}


class Ranks(Job):
    """With the gate, but without an agent."""

    def begin(self, node, standin, *options, env=None, gated=True):
        gate = {"LD_PRELOAD": str(NCCL_GATE), "_REPRISE_NCCL": "1"} if gated else {}
        argv = [standin.folder / "ranks.py", self.folder, *options]
        self.start(node.enter, argv, standin.env | gate | (env or {}))
        return self

    def go_on(self):
        wanted = steps_in(self.output()) + 2
        wait_until(lambda: steps_in(self.output()) >= wanted, PATIENCE, f"step {wanted}")
        return self

    def end(self):
        (self.folder / "last").touch()
        return self.wait()

    def wait(self):
        self._reaper.communicate(timeout=PATIENCE)
        return self.output(), results(self.folder)

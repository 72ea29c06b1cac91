"""Jobs with live NCCL, cut at random moments."""

import contextlib
import os
import random
import re
import statistics
import time

from machine import bare_gpus, no_phase
from outcomes import CannotRun, Failed
from training import Training

from reprise_core.linux.native import NCCL_GATE
from reprise_core.linux.processes import Process
from reprise_proto.errors import RepriseError

JOBS = {
    "ddp-1": ("ddp", 1, []),
    "ddp-2": ("ddp", 2, ["--nccl"]),
    "fsdp-2": ("fsdp", 2, ["--nccl"]),
    "pipeline-4": ("pipeline", 4, ["--nccl"]),
}
CUTS_TO_A_STOP = 3
TIMEOUT = 10
UNCUT_STEPS = 20
"""A job that dies after these was not killed by its set-up, or by the gate's mere presence."""

ERROR = re.compile(r"^.*(?:Error: |exception: |NCCL WARN |failed \(exitcode).*", re.MULTILINE)


class Ranks(Training):
    def __init__(self, machine, name, kind, count, *options):
        super().__init__(machine, name)
        torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={count}"]
        self.command = [machine.python, *torchrun, machine.work / "ranks.py", kind, *options]
        self.cuts = []
        """The step at which each began."""
        self.end_after(1 << 23)

    def end_after(self, step):
        self.write_number("last", step)

    @property
    def lines(self):
        return [line for line in self.read("out").split("\n")[:-1] if line.startswith("step ")]

    def go_on(self):
        """For some steps, and to a random moment."""
        self.reach(len(self.lines) + 2)
        time.sleep(random.uniform(0, 0.1))

    def begin(self):
        """Yields its versions, and lets it take its first steps."""
        said = re.compile(r"versions: (.*)\n")
        self._wait_for(lambda: said.search(self.read("out")))
        yield "versions", said.search(self.read("out"))[1]
        self.reach(UNCUT_STEPS)

    def note_cut(self):
        self.cuts.append(len(self.lines))

    @contextlib.contextmanager
    def telling_progress(self):
        try:
            yield
        except (Failed, RepriseError) as error:
            cuts = f"cut {len(self.cuts)}, begun at step {self.cuts[-1]}" if self.cuts else "no cut"
            raise Failed(f"After {len(self.lines)} steps and {cuts}: {error}") from None

    def _ended(self):
        """The cause is in the middle of torchrun's output, which a report leaves out."""
        if not (error := ERROR.search(self.read("err"))):
            return super()._ended()
        return Failed(f"The job exited with {self.process.returncode}: {error[0]}")


@contextlib.contextmanager
def compared(machine, name, kind, count, *options, one_gpu=False):
    """Its losses must be those of a run without Reprise, from a single start."""
    if len(machine.inventory.devices) < (needed := 1 if one_gpu else count):
        raise CannotRun(f"It needs {needed} GPU{'s' * (needed > 1)}.")
    shared = ["--one-gpu"] * one_gpu
    with (
        Ranks(machine, f"{name}-uninterrupted", kind, count, *shared) as reference,
        Ranks(machine, name, kind, count, *shared, *options) as job,
    ):
        with job.telling_progress():
            yield job
            job.end_after(len(job.lines) + 2)
            job.expect(0)
        reference.end_after(len(job.lines))
        reference.start_bare().expect(0)
        for found, expected in zip(job.lines, reference.lines, strict=True):
            if found != expected:
                raise Failed(f"It printed\n{found}\nand an uninterrupted run printed\n{expected}")
        if len(job.read("starts").split()) != count:
            raise Failed("It started again from zero.")


def gate(machine, cuts):
    """Two ranks off the GPU and back without CRIU, once for longer than PyTorch's time-out."""
    with compared(machine, "gate", "ddp", 2, f"--timeout={TIMEOUT}") as job:
        job.start_bare({"LD_PRELOAD": str(NCCL_GATE), "_REPRISE_NCCL": "1"})
        yield from job.begin()
        for number in range(cuts):
            job.go_on()
            job.note_cut()
            pids = Process.find(job.process.pid).tree
            with bare_gpus().suspended(pids, lambda text: None, no_phase) as suspension:
                if len(suspension.state.cuda_pids) < 2:
                    raise Failed("Reprise did not see that both ranks use CUDA.")
                time.sleep(1.5 * TIMEOUT * (number == 1))
    yield "cuts", cuts
    yield "steps", len(job.lines)


def shared_gpu(machine):
    """Two ranks on one GPU are refused a checkpoint, and go on."""
    with compared(machine, "shared-gpu", "ddp", 2, one_gpu=True) as job:
        job.flags = ["--nccl"]
        yield from job.start().begin()
        try:
            job.checkpoint()
        except Failed as refusal:
            if "share 1 GPU" not in str(refusal):
                raise
        else:
            raise Failed("Reprise did not see that the ranks share a GPU.")
        job.go_on()
    yield "steps", len(job.lines)


def under_reprise(machine, name, cuts):
    kind, count, flags = JOBS[name]
    if kind == "fsdp" and "GPU_CHECK_BACKEND" in os.environ:
        raise CannotRun("FSDP needs PyTorch's own NCCL back end.")
    seconds = []
    with compared(machine, name, kind, count) as job:
        job.flags = flags
        yield from job.start().begin()
        for number in range(1, cuts + 1):
            job.go_on()
            job.note_cut()
            stops = number % CUTS_TO_A_STOP == 0
            seconds.append((job.stop() if stops else job.checkpoint())["phases"]["gpu-nccl"])
            if stops:
                job.restore()
        yield "cuts", f"{cuts}, of which {cuts // CUTS_TO_A_STOP} stopped it"
        yield "seconds to reach one", {"median": statistics.median(seconds), "most": max(seconds)}
    yield "steps", len(job.lines)

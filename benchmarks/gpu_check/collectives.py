"""Jobs with live NCCL, cut at random moments."""

import contextlib
import os
import random
import statistics
import time

from machine import bare_gpus, no_phase
from outcomes import CannotRun, Failed
from training import Training

from reprise_core.linux.native import NCCL_GATE
from reprise_core.linux.processes import Process

JOBS = {
    "ddp-1": ("ddp", 1, []),
    "ddp-2": ("ddp", 2, ["--nccl"]),
    "fsdp-2": ("fsdp", 2, ["--nccl"]),
    "pipeline-4": ("pipeline", 4, ["--nccl"]),
}
CUTS_TO_A_STOP = 3
TIMEOUT = 10


class Ranks(Training):
    def __init__(self, machine, name, kind, count, *options):
        super().__init__(machine, name)
        torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={count}"]
        self.command = [machine.python, *torchrun, machine.work / "ranks.py", kind, *options]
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


@contextlib.contextmanager
def compared(machine, name, kind, count, *options):
    """Its losses must be those of a run without Reprise, from a single start."""
    with (
        Ranks(machine, f"{name}-uninterrupted", kind, count) as reference,
        Ranks(machine, name, kind, count, *options) as job,
    ):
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
        for number in range(cuts):
            job.go_on()
            pids = Process.find(job.process.pid).tree
            with bare_gpus().suspended(pids, lambda text: None, no_phase) as suspension:
                if len(suspension.state.cuda_pids) < 2:
                    raise Failed("Reprise did not see that both ranks use CUDA.")
                time.sleep(1.5 * TIMEOUT * (number == 1))
    yield "cuts", cuts
    yield "steps", len(job.lines)


def under_reprise(machine, name, cuts):
    kind, count, flags = JOBS[name]
    if kind == "fsdp" and "GPU_CHECK_BACKEND" in os.environ:
        raise CannotRun("FSDP needs PyTorch's own NCCL back end.")
    seconds = []
    with compared(machine, name, kind, count) as job:
        job.flags = flags
        job.start()
        for number in range(1, cuts + 1):
            job.go_on()
            stops = number % CUTS_TO_A_STOP == 0
            seconds.append((job.stop() if stops else job.checkpoint())["phases"]["gpu-nccl"])
            if stops:
                job.restore()
        yield "cuts", f"{cuts}, of which {cuts // CUTS_TO_A_STOP} stopped it"
        yield "seconds to reach one", {"median": statistics.median(seconds), "most": max(seconds)}
    yield "steps", len(job.lines)

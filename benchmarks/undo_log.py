"""What the undo log costs a job: `python -m benchmarks.undo_log [RUNS]`.

One job runs each workload when it is told to, before its first checkpoint and after one. The same
program runs beside it without Reprise, and they take turns.
"""

import statistics
import subprocess
import sys
import tarfile
from io import BytesIO
from pathlib import Path
from typing import NamedTuple

from testbed import Site, wait_until
from tests.desk import REPRISE, WORKLOADS, Desk

WORKER = """
import contextlib, os, subprocess, sys, time
import torch

spent = []

@contextlib.contextmanager
def in_files():
    began = time.perf_counter(); yield; spent.append(time.perf_counter() - began)

def read():
    for _ in range(100_000):
        fd = os.open("archive.tar", os.O_RDONLY); os.read(fd, 4096); os.close(fd)

def train():
    torch.set_num_threads(1)
    model = torch.nn.TransformerEncoderLayer(256, 4, 1024)
    optimizer, batch = torch.optim.AdamW(model.parameters()), torch.randn(64, 8, 256)
    for step in range(60):
        loss = model(batch).square().mean(); loss.backward()
        optimizer.step(); optimizer.zero_grad()
        with in_files(), open("loss.csv", "a") as log: print(step, loss.item(), file=log)
    with in_files():
        torch.save(model.state_dict(), "draft.pt"); os.replace("draft.pt", "model.pt")

def unpack():
    subprocess.run(["tar", "xf", "archive.tar", "-C", folder], check=True)

def start():
    subprocess.run(["sh", "-c", "for n in $(seq 500); do /bin/true; done"], check=True)

def write_static():
    subprocess.run(["./writer"], check=True)

train()
while True:
    while not os.path.exists("order"): time.sleep(0.05)
    folder = f"tree-{time.monotonic_ns()}"; os.mkdir(folder)
    work = globals()[open("order").read()]
    spent.clear(); began = time.perf_counter(); work(); seconds = time.perf_counter() - began
    with open("seconds", "w") as answer: print(seconds, sum(spent), file=answer)
    os.unlink("order")
"""
WRITER = """
#include <fcntl.h>
#include <unistd.h>
int main(void) {
    int fd = open("written", O_WRONLY | O_CREAT | O_TRUNC, 0644);
    for (int n = 0; n < 20000; n++) if (write(fd, (char[4096]){0}, 4096) < 0) return 1;
    return unlink("written");
}
"""
WORKS = {
    "read": "100,000 reads, each with its open",
    "train": "PyTorch: 60 steps, a log and a save",
    "unpack": "tar: 10,000 small files",
    "start": "500 programs started",
    "write_static": "A static program: 20,000 writes",
}


class Seconds(NamedTuple):
    whole: float
    in_files: float
    """Of PyTorch, in whose whole time a machine's noise hides one percent."""


def furnished(host):
    desk = Desk.new(host, "alice")
    desk.write("worker.py", WORKER)
    with tarfile.open(desk.folder / "archive.tar", "w") as archive:
        for number in range(10_000):
            member = tarfile.TarInfo(f"{number // 100}/{number}")
            member.size = 2000
            archive.addfile(member, BytesIO(bytes(member.size)))
    build = ["gcc", "-static", "-xc", "-", "-o", desk.folder / "writer"]
    subprocess.run(build, input=WRITER, text=True, check=True)
    return desk


def seconds(desk, work):
    subprocess.run(["sync"], check=True)
    order = desk.write("draft", work).rename(desk.folder / "order")
    wait_until(lambda: not order.exists(), 600, work)
    return Seconds(*map(float, desk.read("seconds").split()))


def row(words, stage, pairs, digits=2):
    ratios = sorted(under / alone for alone, under in pairs)
    alone, under = map(statistics.median, zip(*pairs, strict=True))
    middle, low, high = (
        f"{r:.{digits}f}" for r in (statistics.median(ratios), ratios[0], ratios[-1])
    )
    print(
        f"| {words} | {stage} | {alone:.2f} s | {under:.2f} s | {middle} ({low} to {high}) |",
        flush=True,
    )


def main(runs):
    command = [Path(WORKLOADS, "bin/python"), "worker.py"]
    with Site(REPRISE) as site:
        host = site.add_host("a")
        plain, job = furnished(host), furnished(host)
        plain.started.append(host.popen(command, user="alice", cwd=plain.folder))
        job.start(command, "--every", "never")
        for desk in (plain, job):
            seconds(desk, "read")
        print("| Work | Log | Plain | Under Reprise | Ratio |\n|---|---|--:|--:|--:|")
        for stage in ("Before the first checkpoint", "On"):
            for work, words in WORKS.items():
                if stage == "On":
                    job.checkpoint()
                pairs = []
                for turn in range(runs):
                    found = {id(d): seconds(d, work) for d in (plain, job)[:: turn % 2 or -1]}
                    pairs.append((found[id(plain)], found[id(job)]))
                row(words, stage, [(alone.whole, under.whole) for alone, under in pairs])
                if work == "train":
                    pairs = [(a.whole, a.whole + u.in_files - a.in_files) for a, u in pairs]
                    row("The same, by the time in its log and its save alone", stage, pairs, 3)
        plain.clear(), job.clear()


if __name__ == "__main__":
    main(int([*sys.argv, 7][1]))

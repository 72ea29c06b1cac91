"""A random program of NCCL calls, which all ranks draw from one seed and each takes its part in.

It does not pause: it works until rank 0 sees the file FOLDER/last, or for --steps. At the end each
rank writes the number of steps, and a digest of all that it received, to FOLDER/result-RANK.
"""

import argparse
import ctypes
import hashlib
import os
import random
import sys
import time
from pathlib import Path

from nccl import FLOAT, Nccl

COUNT, CAPTURING_STREAM, PR_SET_NAME = 64, 0xCA, 15
Buffer = ctypes.c_float * COUNT


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--here", type=int, nargs="+", help="the ranks on this node")
    parser.add_argument("--gpus", type=int, nargs="+", help="of those; by default one each")
    parser.add_argument("--stray", action="store_true", help="each has a context on GPU 0 too")
    parser.add_argument("--steps", type=int, default=1 << 30)
    parser.add_argument("--oddity", choices=["graph", "window", "idler", "remake", "keeper"])
    options = parser.parse_args()
    here = options.here or range(options.ranks)
    for number, gpu in zip(here, options.gpus or range(len(here)), strict=True):
        if not os.fork():
            ctypes.CDLL(None).prctl(PR_SET_NAME, b"rank%d" % number)
            return Rank(options, number, gpu).work()
    sys.exit(any(os.wait()[1] for _ in here))


class Rank:
    def __init__(self, options, number, gpu):
        with (options.folder / "starts").open("a") as starts:
            starts.write("x")
        self.options, self.number = options, number
        self.nccl = Nccl(gpu, idle=[0] * options.stray)
        self.draw, self.own_draw = random.Random(options.seed), random.Random()
        self.digest, self.buffers = hashlib.sha256(b"%d" % number), []
        everyone = [*range(options.ranks)]
        self.comms = [(everyone, self.join("world", everyone))]
        some = self.draw.sample(everyone, self.draw.randint(1, len(everyone)))
        self.comms.append((some, self.join("some", some)))
        self.split()
        if ctypes.CDLL(None).getenv(b"NCCL_P2P_DISABLE"):
            (options.folder / "p2p-disabled").touch()

    def join(self, name, members):
        blocking, path = self.draw.random() < 0.5, self.options.folder / f"id-{name}"
        if self.number not in members:
            return None
        if self.number == members[0]:
            path.with_suffix(".new").write_bytes(self.nccl.unique_id())
            path.with_suffix(".new").rename(path)
        while not path.exists():
            time.sleep(0.01)
        return self.nccl.join(path.read_bytes(), members.index(self.number), len(members), blocking)

    def split(self):
        everyone, world = self.comms[0]
        colors = [self.draw.choice([0, 0, 1, 1, -1]) for _ in everyone]
        own = colors[self.number]
        comm = self.nccl.split(world, own, -self.number, blocking=self.draw.random() < 0.5)
        for color in (0, 1):
            members = [rank for rank in reversed(everyone) if colors[rank] == color]
            self.comms.append((members, comm if color == own else None))

    def work(self):
        folder, step = self.options.folder, 0
        while step < self.options.steps:
            step += 1
            for _ in range(self.draw.randint(1, 8)):
                self.issue()
                time.sleep(self.own_draw.choice([0, 0, 0, 0.001, 0.004]))
            self.be_odd(step)
            # The sum tells all ranks what rank 0 has seen, and is no part of the result.
            ends = Buffer(self.number == 0 and (folder / "last").exists())
            self.nccl("AllReduce", ends, ends, COUNT, FLOAT, 0, self.comms[0][1], None)
            self.nccl.synchronize()
            self.digest.update(b"".join(map(bytes, self.buffers)))
            self.buffers.clear()
            if self.number == 0:
                print(f"step {step}: {self.digest.hexdigest()[:12]}", flush=True)
            if ends[0]:
                break
        (folder / f"result-{self.number}").write_text(f"{step} {self.digest.hexdigest()}")

    def issue(self):
        members, comm = self.draw.choice([each for each in self.comms if each[0]])
        kind = self.draw.choice(["sum", "broadcast", "send", "ring", "group"])
        one, other = (self.draw.randrange(len(members)) for _ in range(2))
        if kind == "group":  # Of several communicators.
            chosen = [comm for _, comm in self.comms if self.draw.random() < 0.6 and comm]
            self.nccl("GroupStart")
            for each in chosen:
                self.nccl("AllReduce", self.buffer(), self.buffer(), COUNT, FLOAT, 0, each, None)
            self.nccl("GroupEnd")
        if not comm:
            return
        own = members.index(self.number)
        if kind == "sum":
            self.nccl("AllReduce", self.buffer(), self.buffer(), COUNT, FLOAT, 0, comm, None)
        if kind == "broadcast":
            self.nccl("Broadcast", self.buffer(), self.buffer(), COUNT, FLOAT, one, comm, None)
        if kind == "send" and one != other and own in (one, other):
            call, peer = ("Send", other) if own == one else ("Recv", one)
            self.nccl(call, self.buffer(), COUNT, FLOAT, peer, comm, None)
        if kind == "ring":
            self.nccl("GroupStart")
            for call, peer in (("Send", own + 1), ("Recv", own - 1)):
                self.nccl("GroupStart")
                self.nccl(call, self.buffer(), COUNT, FLOAT, peer % len(members), comm, None)
                self.nccl("GroupEnd")
            self.nccl("GroupEnd")

    def buffer(self):
        seed = self.digest.digest() + bytes([len(self.buffers)])
        self.buffers.append(Buffer(*hashlib.shake_128(seed).digest(COUNT)))
        return self.buffers[-1]

    def be_odd(self, step):
        oddity, world = self.options.oddity, self.comms[0][1]
        if oddity == "graph":
            self.nccl(
                "AllReduce", self.buffer(), self.buffer(), COUNT, FLOAT, 0, world, CAPTURING_STREAM
            )
        if oddity == "window":
            self.nccl("CommWindowRegister", world, None, 0, None, 0)
        if oddity == "idler" and self.number == 1 and step == 2:
            (self.options.folder / "idling").touch()
            while not (self.options.folder / "go").exists():
                time.sleep(0.01)
        if oddity == "keeper":  # Rank 1 destroys a communicator long after the others.
            self.kept = self.nccl.split(world, 0, self.number) if step == 1 else self.kept
            if self.kept and (self.number != 1 or (self.options.folder / "go").exists()):
                self.nccl("CommDestroy", self.kept)
                self.kept = None
        if oddity == "remake" and step % 20 == 0:
            for _, comm in self.comms[2:]:
                if comm:
                    self.nccl("CommDestroy", comm)
            del self.comms[2:]
            self.split()


if __name__ == "__main__":
    main()

"""A small scheduler: one user's jobs take turns on fewer slots than they need.

    share.py --certificates tls --user alice --node n1 --node n2 --turn 3600 jobs.toml

jobs.toml has a line `name = ["program", "argument"]` for each job. Jobs start through ssh, in the
current folder, and write to NAME.out there. Everything else goes through the agents' API.
"""

import argparse
import os
import pwd
import shlex
import subprocess
import sys
import time
import tomllib
from dataclasses import dataclass, field
from pathlib import Path

from reprise_proto.errors import EXIT_STOPPED, Cause, RepriseError
from reprise_proto.scheduler import Scheduler

LOOK_SECONDS = 0.5
PATIENCE_SECONDS = 5


@dataclass
class Node:
    name: str
    agent: Scheduler
    running: dict[str, subprocess.Popen[bytes]] = field(default_factory=dict)


class Share:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.owner = pwd.getpwnam(options.user).pw_uid
        self.commands: dict[str, list[str]] = tomllib.loads(options.jobs.read_text())
        self.waiting = list(self.commands)
        self.failed: list[str] = []
        self.nodes = [
            Node(name, Scheduler.remote(f"{name}:{options.port}", options.certificates))
            for name in options.node
        ]

    def run(self) -> None:
        while self.waiting or any(node.running for node in self.nodes):
            for node in self.nodes:
                self.collect(node)
                try:
                    self.serve(node)
                except RepriseError as error:  # One node's trouble must not stop the others.
                    print(f"{node.name}: {error.what}", file=sys.stderr)
            time.sleep(LOOK_SECONDS)

    def collect(self, node: Node) -> None:
        for name, process in list(node.running.items()):
            if (status := process.poll()) is None:
                continue
            del node.running[name]
            if status == EXIT_STOPPED:  # By us, by a deadline, or by a drain.
                self.waiting.append(name)
            else:
                print(f"{name} ended with status {status}", flush=True)
                self.failed += [name] if status else []

    def serve(self, node: Node) -> None:
        listed = node.agent.jobs(self.owner, timeout=PATIENCE_SECONDS)
        name = next((name for name in self.waiting if self.fits(node, name)), None)
        if name is None or listed.HasField("draining"):
            return
        if len(node.running) < self.options.slots:
            self.start(node, name)
            return
        # Of the jobs that have had their turn, the one with least to lose makes way.
        turn = self.options.turn
        served = {job.job.run_id for job in listed.jobs if job.seconds_at_risk >= turn}
        for victim in node.agent.victims():
            if victim.name in node.running and victim.run_id in served:
                saved = node.agent.checkpoint(victim, stop=True).checkpoint
                print(f"{victim.name} stopped at checkpoint {saved.sequence}", flush=True)
                node.running[victim.name].wait()
                return

    def fits(self, node: Node, name: str) -> bool:
        try:
            return node.agent.fit(self.owner, name, timeout=PATIENCE_SECONDS).fits
        except RepriseError as error:
            if error.cause is Cause.NOT_FOUND:  # With no checkpoint yet, it can start anywhere.
                return True
            raise

    def start(self, node: Node, name: str) -> None:
        run = shlex.join(["reprise", "run", f"--name={name}", "--", *self.commands[name]])
        line = f"cd {shlex.quote(os.getcwd())} && exec {run} >>{shlex.quote(f'{name}.out')}"
        argv = ["ssh", "-l", self.options.user, node.name, line]
        node.running[name] = subprocess.Popen(argv, stdin=subprocess.DEVNULL)
        self.waiting.remove(name)
        print(f"{name} runs on {node.name}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("jobs", type=Path)
    parser.add_argument("--certificates", type=Path, required=True, help="of an operator")
    parser.add_argument("--user", required=True)
    parser.add_argument("--node", action="append", required=True)
    parser.add_argument("--port", type=int, default=790)
    parser.add_argument("--slots", type=int, default=1, help="on each node")
    parser.add_argument("--turn", type=float, default=3600, help="in seconds")
    try:
        share = Share(parser.parse_args())
    except (KeyError, OSError, tomllib.TOMLDecodeError, RepriseError) as error:
        parser.error(str(error))
    share.run()
    sys.exit(1 if share.failed else 0)


if __name__ == "__main__":
    main()

"""One of `programs/`, in a folder of alice's home on NFS."""

import itertools
import json
import secrets
import shlex
from pathlib import Path

import pytest

from testbed.vm.disks import WORKLOADS
from testbed.vm.guest import wait_for
from tests.slurm.batch import ENDED

PROGRAMS = Path(__file__).with_name("programs")
MARKS = [
    *(pytest.mark.site, pytest.mark.slow),
    *(pytest.mark.xdist_group("site"), pytest.mark.timeout(3600)),
]


class Job:
    def __init__(self, site, program, arguments):
        self.site, self.name = site, f"job-{secrets.token_hex(3)}"
        self.command = shlex.join([f"{WORKLOADS}/bin/python", program, *arguments])
        self.id, self._runs = None, 0
        site.head.run(f"mkdir {self.name}", "alice")
        for name in (program, "steps.py"):
            self.write(name, (PROGRAMS / name).read_text())

    def shell(self, guest, script, **options):
        return guest.run(f"cd {self.name}\n{script}", "alice", **options)

    def write(self, name, text=""):
        self.shell(self.site.head, f"cat >{name}", input=text)

    def read(self, name):
        """From the server's own disk, which no client's cache stands before."""
        return self.site.head.read(f"/srv/home/alice/{self.name}/{name}")

    def wait_for(self, text, file="out", times=1):
        looks = itertools.count(1)

        def seen():
            ended = next(looks) % 20 == 0 and self._has_ended()
            found = self.read(file).count(text) >= times
            assert found or not ended, f"it ended without {text!r} in {file}"
            return found

        wait_for(seen, f"{text!r} in {file}")
        return self

    def reach(self, pause):
        """Lets it run up to that pause. Returns the node on which it waits there."""
        for earlier in range(pause):
            self.write(f"go-{earlier}")
        self.wait_for("\n", f"paused-{pause}")
        return self.site.guests[self.read(f"paused-{pause}").strip()]

    def reprise(self, guest, verb, *words, **options):
        return self.shell(guest, shlex.join(["reprise", verb, self.name, *words]), **options)

    def show(self, guest):
        return json.loads(self.reprise(guest, "show", "--json").stdout)

    def checkpoint(self, guest, *words):
        return json.loads(self.reprise(guest, "checkpoint", "--json", *words).stdout)["checkpoint"]

    def submit(self, *options, launcher=""):
        self.write("job.sh", f"#!/bin/bash\n{launcher} {self.command}\n")
        words = ["--parsable", "--output=out", "--error=err", *options, "job.sh"]
        script = f"REPRISE_NAME={self.name} reprise sbatch {shlex.join(words)}"
        self.id = self.shell(self.site.head, script).stdout.strip()
        return self

    def slurm(self, field):
        shown = f"squeue --noheader --states=all --jobs={self.id} --Format={field}:99"
        return self.site.head.run(shown).stdout.strip()

    def run_out_of_time(self, seconds):
        """Until it has been requeued. Its next slice is long again."""
        self.site.head.run(f"scontrol update JobId={self.id} EndTime=now+{seconds}")
        self.wait_for("to requeue", "err")
        wait_for(lambda: self.slurm("RestartCnt") == "1", "its requeue")
        self.site.head.run(f"scontrol update JobId={self.id} TimeLimit=60")

    def requeue_away_from(self, node):
        """Not by `scontrol requeue`, at which this Slurm removes the job's /tmp at once."""
        drain = f"scontrol update NodeName={node.name} State=DRAIN Reason=test"
        self.site.head.run(f"{drain}; scancel --batch --signal=TERM {self.id}")

    def start(self, guest, *flags, under=""):
        """Without Slurm. `under` is a prefix that root runs, which must end as alice."""
        self._runs += 1
        run = f"reprise run --name {self.name} {shlex.join(flags)} -- {self.command}"
        script = f"cd ~/{self.name}; {run} >>out 2>>err; echo $? >status-{self._runs}"
        alice = "setpriv --reuid=alice --regid=alice --init-groups env HOME=/home/alice"
        guest.run(f"setsid -f {under} {alice} bash -c {shlex.quote(script)} &>/dev/null </dev/null")
        return self

    def kill(self, node):
        """Its shim, which `start` ran there."""
        node.run(f"pkill -KILL --oldest --uid alice --full '_reprise run --name {self.name}'")
        wait_for(lambda: self.show(node)["state"] == "interrupted", "its release")

    def ends(self):
        """Returns Slurm's state, or the exit status of a run without it."""
        return wait_for(self._has_ended, f"{self.name} to end")

    def finishes(self):
        """The proof: what an uninterrupted run prints, from a single start."""
        self.write("go")
        assert self.ends() == ("COMPLETED" if self.id else "0")
        assert self.read("starts") == "x"
        assert self.read("out") == self.uninterrupted()

    def uninterrupted(self, guest=None, prefix=""):
        script = f"mkdir plain; cp *.py plain; cd plain; touch go; {prefix} {self.command}"
        return self.shell(guest or self.site.head, script).stdout

    def describe(self):
        return self.site.head.run(
            f"cd /srv/home/alice/{self.name}; ls -la; tail -n 60 out err"
        ).stdout

    def _has_ended(self):
        if self.id:
            return (state := self.slurm("State")) in ENDED and state
        return self.read(f"status-{self._runs}").strip()

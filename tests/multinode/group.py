"""A job with a part on each of several hosts, each started by hand."""

from dataclasses import dataclass, field
from pathlib import Path

from testbed import wait_until
from tests.desk import PATIENCE, PYTHON, Desk, Running

PROGRAMS = Path(__file__).with_name("programs")


@dataclass
class Group:
    desk: Desk
    count: int = 2
    megabytes: int = 0
    parts: list[Running] = field(default_factory=list)

    def __post_init__(self):
        self.desk.write("ring.py", (PROGRAMS / "ring.py").read_text())

    def start_part(self, host, index, *flags, command=None):
        command = command or [PYTHON, "ring.py", *map(str, (index, self.count, self.megabytes))]
        out = self.desk.folder / f"out-{index}"
        with (out if out.exists() else self.desk.write(out.name)).open("a") as stdout:
            part = self.desk.at(host).start(
                command, f"--part={index}/{self.count}", *flags, stdout=stdout
            )
        part.out = out
        return part

    def start(self, hosts, *flags):
        self.parts = [self.start_part(host, index, *flags) for index, host in enumerate(hosts)]
        self.desk = self.desk.at(hosts[0])
        return self

    def lines(self, index):
        log = self.desk.folder / f"log-{index}"
        return log.read_text().splitlines() if log.exists() else []

    def advance(self, continued=False):
        """Until every rank has heard more from its neighbour than a socket can hold back."""
        for part in self.parts if continued else ():
            part.wait_to_say("continuing")
        before = [len(self.lines(index)) for index in range(self.count)]

        def moved():
            assert all(part.process.poll() is None for part in self.parts), self.said
            return all(len(self.lines(index)) > had + 20 for index, had in enumerate(before))

        wait_until(moved, PATIENCE, "the ring to move")
        return self

    @property
    def said(self):
        return "\n".join(part.said for part in self.parts)

    def expect(self, status):
        assert [part.wait() for part in self.parts] == [status] * self.count, self.said
        return self

    def evict(self, index=0):
        self.parts[index].evict()
        return self.expect(85)

    def finish(self):
        """The proof: every byte arrived once, and no rank began again."""
        self.desk.write("go")
        self.expect(0)
        for index in range(self.count):
            heard = (index - 1) % self.count
            assert self.desk.read(f"out-{index}") == f"rank {index} heard {heard} True\n"
            assert self.desk.read(f"starts-{index}") == "x"
            assert self.lines(index) == list(map(str, range(len(self.lines(index)))))

"""A head and two nodes, with systemd, cgroup v2, AppArmor, Slurm and NFS, and no route out.

The head is Slurm's controller, the login node and the file server. All three mount /home and
/shared from it with root squashed, and each Slurm job has a /tmp and a /dev/shm of its own.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Self

from testbed.host import Host
from testbed.namespaces import Site
from testbed.vm import disks
from testbed.vm.guest import PATIENCE, Guest, Hardware
from testbed.waiting import wait_until

_NUMBERS = {"head": 10, "n1": 11, "n2": 12}
"""The last parts of their addresses, which root/etc/hosts repeats."""
_SITE_FILES = "-C /etc reprise/reprise.toml reprise/site.key"


@contextlib.contextmanager
def isolated_host(*, keep: bool = False) -> Iterator[tuple[Host, Path]]:
    """A place for guests that end with it, and a folder for their files."""
    with Site(keep=keep) as site:
        host = site.add_host("emulator")
        host.run(["ip", "link", "add", "switch", "up", "type", "bridge"])
        yield host, site.state


class VirtualSite:
    def __init__(self, host: Host, folder: Path, images: Path) -> None:
        self.folder = folder
        self.guests = {
            name: Guest(name, number, host, folder, images / "site.img", Hardware())
            for name, number in _NUMBERS.items()
        }
        self.head, *self.nodes = self.guests.values()
        self.head.more_disks = [folder / "exports.qcow2"]

    @classmethod
    @contextlib.contextmanager
    def started(cls, images: Path, *, keep: bool = False) -> Iterator[Self]:
        """`images` is the folder of `disks.build_site`. Reprise's site is not yet set up."""
        with isolated_host(keep=keep) as (host, folder):
            site = cls(host, folder, images)
            host.run(["qemu-img", "create", "-qf", "qcow2", *site.head.more_disks, "8G"])
            for guest in site.guests.values():
                guest.power_on()
            _on_each(list(site.guests.values()), Guest.wait_until_up)
            yield site

    def install(self) -> None:
        """The manual's steps that follow those in the image."""
        _, on_file_server, on_one_node, on_every_node = disks.manual_steps()
        self.head.run(on_file_server)
        first, *others = (*self.nodes, self.head)
        first.run(on_one_node)
        files = first.run(f"tar -cz {_SITE_FILES} | base64").stdout
        _on_each(others, lambda guest: guest.run("base64 -d | tar -xpz -C /etc", input=files))
        _on_each([first, *others], lambda guest: guest.run(on_every_node))

    def boot(self, node: Guest, hardware: Hardware) -> None:
        """Sees to it that the node is on, is of this kind, and takes jobs."""
        if node.is_on and node.hardware != hardware:
            node.run("sync")
            node.cut_power()
        if not node.is_on:
            node.hardware = hardware
            node.power_on()
            node.wait_until_up()

        def takes_jobs() -> bool:
            resume = f"scontrol update NodeName={node.name} State=RESUME"
            shown = f"sinfo --noheader --nodes={node.name} --format=%t"
            state = self.head.run(f"{resume} || true; {shown}").stdout.strip()
            return state in ("idle", "mix", "alloc")

        wait_until(takes_jobs, PATIENCE, f"{node.name} to take jobs")


def _on_each(guests: Sequence[Guest], action: Callable[[Guest], object]) -> None:
    with ThreadPoolExecutor(len(guests)) as pool:
        list(pool.map(action, guests))

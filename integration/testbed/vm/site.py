"""A head and two nodes, with systemd, cgroup v2, AppArmor, Slurm and NFS, and no route out.

The head is Slurm's controller, the login node and the file server. All three mount /home and
/shared from it with root squashed, and each Slurm job has a /tmp and a /dev/shm of its own.
"""

import contextlib
import shutil
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Self

from testbed.host import Host
from testbed.namespaces import Site
from testbed.vm import disks
from testbed.vm.guest import Guest, Hardware, wait_for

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
        """`images` is the folder that `build` has filled."""
        self.folder = folder
        self.guests = {
            name: Guest(name, number, host, folder, [images / f"{name}.0.qcow2"], Hardware())
            for name, number in _NUMBERS.items()
        }
        self.head, *self.nodes = self.guests.values()
        self.head.images = [*self.head.images, images / "head.1.qcow2"]

    @classmethod
    @contextlib.contextmanager
    def started(cls, images: Path, *, keep: bool = False) -> Iterator[Self]:
        """As it was just after its installation. `keep` leaves its folder behind."""
        with isolated_host(keep=keep) as (host, folder):
            site = cls(host, folder, images)
            site._power_on()
            yield site

    @classmethod
    def build(cls, images: Path) -> None:
        """Installs a site from the source, unless that is done, and keeps its disks."""
        with disks.building(images / "installed", disks.build_site(images)) as marker:
            if not marker:
                return
            with isolated_host() as (host, folder):
                site, exports = cls(host, folder, images), images / "blank.img"
                host.run(["truncate", "--size=8G", exports])
                for guest in site.guests.values():
                    guest.images = [images / "site.img", exports][: len(guest.images)]
                site._power_on()
                site._install()
                for guest in (*site.nodes, site.head):
                    guest.shut_down()
                    for disk in guest.disks:
                        (images / disk.name).unlink(missing_ok=True)  # A guest may be using it.
                        shutil.move(disk, images)
            marker.touch()

    def _power_on(self) -> None:
        for guest in self.guests.values():
            guest.power_on()
        _on_each(list(self.guests.values()), Guest.wait_until_up)

    def _install(self) -> None:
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

        wait_for(takes_jobs, f"{node.name} to take jobs")


def _on_each(guests: Sequence[Guest], action: Callable[[Guest], object]) -> None:
    with ThreadPoolExecutor(len(guests)) as pool:
        list(pool.map(action, guests))

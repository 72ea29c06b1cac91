"""Giving a mount namespace GPUs, and making them misbehave."""

import contextlib
import errno
import fcntl
import os
import stat
import struct
import subprocess
import tempfile
import uuid
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

GPU_BYTES = 256 << 20
DRIVER = "580.95.05"
MODEL = "NVIDIA H100 80GB HBM3"

_MAX_GPUS = 8
_LOOP_CTL_GET_FREE = 0x4C82
_LOOP_CONFIGURE = 0x4C0A
_LO_FLAGS_AUTOCLEAR = 4

_PRIVATE_DEV = """
mount --make-rprivate /
mount -t tmpfs -o mode=755 standin "$1"
cd /dev
cp -a null zero full random urandom tty ptmx fuse fd stdin stdout stderr net "$1"
for folder in pts shm; do mkdir "$1/$folder"; mount --bind $folder "$1/$folder"; done
mount --no-mtab --move "$1" /dev
"""


class Call(NamedTuple):
    name: str
    process: str
    result: int
    """-1 when it starts to hang."""


class GpuNode:
    """Replaces /dev in the mount namespace of `pid` with one that has GPUs."""

    def __init__(self, pid: int, count: int = 2) -> None:
        assert not os.path.samefile(f"/proc/{pid}/ns/mnt", "/proc/self/ns/mnt")
        self.enter = ["nsenter", f"--target={pid}", "--mount", "--net"]
        with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:  # A host may have its own /tmp.
            subprocess.run([*self.enter, "sh", "-ec", _PRIVATE_DEV, "sh", folder], check=True)
        self._dev = Path(f"/proc/{pid}/root/dev")
        self._faults = self._dev / "standin/faults"
        self._calls = self._dev / "standin/calls"
        self._faults.mkdir(parents=True)
        self._calls.touch()
        for path in (self._faults.parent, self._faults, self._calls):
            path.chmod(0o777)
        self._memory = _loop_device((_MAX_GPUS + 1) * GPU_BYTES)
        self.uuids = [f"GPU-{uuid.uuid4()}" for _ in range(count)]
        for name in ("ctl", "-uvm", *range(count)):
            device = self._dev / f"nvidia{name}"
            os.mknod(device, stat.S_IFBLK, os.fstat(self._memory).st_rdev)
            device.chmod(0o666)
        (self._dev / "infiniband").mkdir(0o755)
        os.link(self._dev / "nvidiactl", self._dev / "infiniband/uverbs0")
        self.configure()

    def close(self) -> None:
        os.close(self._memory)

    def configure(
        self, driver: str = DRIVER, models: Sequence[str] = (), mig: Collection[int] = ()
    ) -> None:
        rows = [
            f"{minor} {int(minor in mig)} {name} {models[minor] if models else MODEL}\n"
            for minor, name in enumerate(self.uuids)
        ]
        (self._dev / "standin/gpus").write_text("".join([f"{driver}\n", *rows]))
        (self._dev / "standin/gpus").chmod(0o644)

    def confine(self, *minors: int) -> None:
        """Leaves only these GPUs within reach, as a device cgroup does."""
        for minor in set(range(len(self.uuids))).difference(minors):
            (self._dev / f"nvidia{minor}").unlink()

    def fault(
        self, call: str, kind: str, number: int = 0, *, process: str = "any", once: bool = False
    ) -> None:
        path = self._faults / f"{call}.{process}.{kind}"
        path.write_text(f"{number} {int(once)}\n")
        path.chmod(0o644)

    def mend(self) -> None:
        for path in self._faults.iterdir():
            path.unlink(missing_ok=True)

    def calls(self) -> list[Call]:
        """Every lock, checkpoint, restore, unlock and state query so far, in order of ending."""
        rows = map(str.split, self._calls.read_text().splitlines())
        return [Call(name, process, int(result)) for name, process, result in rows]


@contextlib.contextmanager
def with_gpus(hosts, count=2):
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(contextlib.closing(GpuNode(host.pid, count))) for host in hosts]


def _loop_device(size: int) -> int:
    """A descriptor of a new block device, which goes away when its last user does."""
    with tempfile.TemporaryFile() as backing, open("/dev/loop-control", "rb") as control:
        backing.truncate(size)
        config = struct.pack("II52xI240x", backing.fileno(), 0, _LO_FLAGS_AUTOCLEAR)
        while True:
            device = os.open(f"/dev/loop{fcntl.ioctl(control, _LOOP_CTL_GET_FREE)}", os.O_RDWR)
            try:
                fcntl.ioctl(device, _LOOP_CONFIGURE, config)
                return device
            except OSError as error:
                os.close(device)
                if error.errno != errno.EBUSY:  # Another test took it first.
                    raise

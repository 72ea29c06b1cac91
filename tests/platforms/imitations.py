"""What other kernels and file systems do, brought about on this one. tests/site has them real."""

import contextlib
import subprocess
import tempfile

from testbed import wait_until
from tests.desk import PATIENCE, PYTHON, REPRISE

# Fails linkat(AT_EMPTY_PATH) as Linux before 6.10 does, and O_TMPFILE as NFS and Lustre do.
OLD_KERNEL_ON_LUSTRE = [
    PYTHON,
    "-c",
    """
import ctypes, errno, os, struct, sys
LOAD, EQUALS, HAS_BITS, RETURN = 0x20, 0x15, 0x45, 0x06
linkat, openat = {"x86_64": (265, 257), "aarch64": (37, 56)}[os.uname().machine]
def refusal(call, argument, bits, error):
    return [(LOAD, 0, 0, 0), (EQUALS, 0, 3, call), (LOAD, 0, 0, 16 + 8 * argument),
            (HAS_BITS, 0, 1, bits), (RETURN, 0, 0, 0x50000 | error)]
steps = refusal(linkat, 4, 0x1000, errno.ENOENT)
steps += refusal(openat, 2, os.O_TMPFILE & ~os.O_DIRECTORY, errno.EOPNOTSUPP)
steps += [(RETURN, 0, 0, 0x7FFF0000)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
assert ctypes.CDLL(None).prctl(22, 2, struct.pack("HP", len(steps), ctypes.addressof(code))) == 0
os.execvp(sys.argv[1], sys.argv[1:])
""",
]


def restart_agent_under(host, prefix):
    host.agent.stop()
    (door := host.path("/run/reprise/door")).unlink(missing_ok=True)
    host.popen([*prefix, REPRISE, "agent"], stderr=subprocess.DEVNULL)
    wait_until(door.is_socket, PATIENCE, "the agent")


@contextlib.contextmanager
def ext4(host, *options, room="32m"):
    """A folder for all users. Its device has only that much `room`, whatever it promises."""
    with tempfile.TemporaryDirectory(dir=host.homes) as folder:
        script = f"""
            chmod 755 .; mkdir backing disk; mount -t tmpfs -o size={room} tmpfs backing
            mke2fs -q -t ext4 -O ^has_journal -E nodiscard -N 256 {" ".join(options)} backing/f 32m
            mount -o loop,errors=continue backing/f disk; chmod 1777 disk; sync -f disk
        """
        host.run(["sh", "-ec", script], cwd=folder)
        try:
            yield f"{folder}/disk"
        finally:
            host.run(["umount", "--lazy", "disk", "backing"], cwd=folder)

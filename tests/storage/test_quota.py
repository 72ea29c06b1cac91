"""Quotas, under a kernel that runs as a process: the machine's own may be built without them."""

import ctypes
import json
import os
import struct
import subprocess
import sys
from pathlib import Path

import pytest

from reprise_agent.linux.credentials import User
from reprise_agent.store.location import open_store
from reprise_agent.store.room import lack_of_room
from reprise_proto.errors import RepriseError

KERNEL = Path(os.environ.get("TESTBED_TOOLS", "/opt/reprise-test"), "user-mode-linux/usr")
LIMITED, FREE = User(61001, 61001, ()), User(61002, 61002, ())
STORE = "/mnt/store"
SET_USER_QUOTA, BLOCK_LIMITS = 0x80000800, 1


@pytest.mark.slow
def test_a_quota_is_foreseen_and_binds_a_root_agent(tmp_path):
    disk, report = tmp_path / "disk", tmp_path / "report"
    subprocess.run(["mkfs.ext4", "-q", "-O", "quota", disk, "64M"], check=True)
    machine = [
        "mem=256M",
        f"ubd0={disk}",
        f"uml_dir={tmp_path}",
        "quiet",
        "con=null",
        "con0=null,fd:1",
    ]
    root = ["root=/dev/root", "rootfstype=hostfs", "rootflags=/", "rw"]
    init = [f"init={sys.executable}", "--", "-P", __file__, report]
    console = subprocess.run(
        [KERNEL / "bin/linux.uml", *machine, *root, *init],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        start_new_session=True,  # It ends by signalling its process group.
    )
    assert report.exists(), console.stdout.decode(errors="replace")
    said = json.loads(report.read_text())
    assert said["warned of 7 MB"].startswith(f"the quota of user {LIMITED.uid} leaves 6.2")
    assert f"the quota of user {LIMITED.uid} is used up" in said["wrote 7 MB"]
    assert [step for step, words in said.items() if words] == ["warned of 7 MB", "wrote 7 MB"]


def inside():
    """As process 1 of that kernel. One user has 10 MiB, and has used 4."""
    libc = ctypes.CDLL(None)
    for name in ("quota_tree", "quota_v2"):
        (module,) = KERNEL.glob(f"lib/uml/modules/*/kernel/fs/quota/{name}.ko")
        assert libc.init_module(code := module.read_bytes(), ctypes.c_ulong(len(code)), b"") == 0
    assert libc.mount(b"/dev/ubda", b"/mnt", b"ext4", 0, b"usrquota") == 0
    limits = struct.pack("=8QI4x", 10 << 10, *[0] * 7, BLOCK_LIMITS)
    assert libc.quotactl(SET_USER_QUOTA, b"/dev/ubda", LIMITED.uid, limits) == 0
    os.mkdir(STORE)
    os.chmod(STORE, 0o1777)

    def write(user, size):
        try:
            return open_store(STORE, user).put(f"{user.uid}/{size}", [bytes(size)])
        except RepriseError as error:
            return error

    said = {
        "wrote 4 MiB": write(LIMITED, 4 << 20),
        "warned of 6 MB": lack_of_room(STORE, LIMITED, 6_000_000),
        "warned of 7 MB": lack_of_room(STORE, LIMITED, 7_000_000),
        "warned the other": lack_of_room(STORE, FREE, 7_000_000),
        "wrote 7 MB": write(LIMITED, 7_000_000),
        "wrote 6 MB": write(LIMITED, 6_000_000),
        "the other wrote": write(FREE, 7_000_000),
    }
    return {step: error and error.what for step, error in said.items()}


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(inside()))
    os.sync()

"""Tries the devices that stand for GPUs, and at last more memory than it was given."""

import os

from steps import pause, started


def own_cgroup():
    with open("/proc/self/cgroup") as file:
        return "/sys/fs/cgroup" + file.read().strip().removeprefix("0::")


def opens(device):
    try:
        os.close(os.open(device, os.O_RDONLY))
    except PermissionError:
        return False
    return True


started()
held = os.open(f"{own_cgroup()}/cpu.stat", os.O_RDONLY)  # As Go holds cpu.max.
for step in range(2):
    is_own = os.readlink(f"/proc/self/fd/{held}") == f"{own_cgroup()}/cpu.stat"
    print(step, [opens(f"/dev/card{number}") for number in range(2)], is_own)
    pause(step)
hog = b"x" * (600 << 20)
print("grew past the limit")

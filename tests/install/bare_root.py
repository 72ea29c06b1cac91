"""`bare_root.py ROOT UID CMD...` runs a command that sees nothing of this machine's files.

It must be started in new mount, network and PID namespaces. chroot would not do: a process in one
can make no user namespace.
"""

import ctypes
import os
import subprocess
import sys

MNT_DETACH = 2

root, uid, *command = sys.argv[1:]
script = """ip link set lo up; mount --bind "$0" "$0"; cd "$0"; mount -t proc proc proc
for each in dev sys; do mount --rbind /$each $each; done; pivot_root . mnt"""
subprocess.run(["sh", "-ec", script, root], check=True)
assert ctypes.CDLL(None).umount2(b"/mnt", MNT_DETACH) == 0
os.chdir(home := f"/home/{uid}")
os.setgroups([])
os.setgid(int(uid))
os.setuid(int(uid))
job = subprocess.Popen(command, env={"HOME": home, "PATH": "/usr/bin"})
while (ended := os.wait())[0] != job.pid:  # This is process 1, and gets the orphans.
    pass
sys.exit(os.waitstatus_to_exitcode(ended[1]))

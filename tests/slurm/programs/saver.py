"""Saves its own state on SIGUSR1 and exits. With an argument it also requeues its job."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

state = Path(f"state-{os.environ['SLURM_PROCID']}")
saves = int(state.read_text()) if state.exists() else 0


def save(*_):
    state.write_text(str(saves + 1))
    os.write(1, b"saved\n")
    if sys.argv[1:]:
        subprocess.run(["scontrol", "requeue", os.environ["SLURM_JOB_ID"]])
    sys.exit(0)


signal.signal(signal.SIGUSR1, save)
os.write(1, f"from {saves}\n".encode())
while not os.path.exists("go"):
    time.sleep(0.1)

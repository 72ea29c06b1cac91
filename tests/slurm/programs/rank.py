"""One of COUNT ranks. On SIGNAL they save together, which none can do until all were warned."""

import glob
import os
import signal
import sys
import time
from pathlib import Path

count, number = int(sys.argv[1]), signal.Signals[f"SIG{sys.argv[2]}"]
rank = next(filter(None, map(os.getenv, ("RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID"))))
state, warnings = Path(f"state-{rank}"), []
signal.signal(number, lambda *_: warnings.append(number))
os.write(1, b"from saved\n" if state.exists() else b"from zero\n")
while not os.path.exists("go"):
    if warnings:
        Path(f"warned-{rank}").touch()
        if len(glob.glob("warned-*")) == count:
            time.sleep(int(rank))  # The first to exit must not cost the others their state.
            state.write_text(str(len(warnings)))
            break
    time.sleep(0.1)

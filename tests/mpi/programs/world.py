"""As world.c, without its faults."""

import os
import sys
import time

from mpi4py import MPI

world = MPI.COMM_WORLD
near = world.Split_type(MPI.COMM_TYPE_SHARED).size
before = world.allreduce(world.rank + 1)
for gate in sys.argv[1:]:
    with open("starts", "a") as starts:
        starts.write("x")
    while not os.path.exists(gate):
        world.Iprobe()  # Its last send may be unsent.
        time.sleep(0.1)
after = world.allreduce(before * (world.rank + 1))
if world.rank == 0:
    print("size", world.size, "near", near, "sum", after)

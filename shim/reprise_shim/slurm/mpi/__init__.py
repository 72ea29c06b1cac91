"""What the stand-in `srun` does for MPI programs: it makes one world of a step's tasks."""

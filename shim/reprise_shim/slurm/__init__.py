"""Slurm: the scheduler as a job sees it, and what `reprise sbatch` adds."""

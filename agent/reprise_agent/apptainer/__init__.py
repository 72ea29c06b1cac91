"""Apptainer's containers in a job.

Apptainer's own processes cannot be saved, so it runs beside the job, with a command that only
waits. Its tree of mounts is shown in the job's namespace, and the job's command changes its root
directory to that. CRIU then has an ordinary process to save, and a restore makes the tree anew.
"""

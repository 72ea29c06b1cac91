"""The job's files: noted or copied at a checkpoint, and made to agree with it at a restore."""

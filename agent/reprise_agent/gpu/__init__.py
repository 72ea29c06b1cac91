"""Taking a job off its GPUs before CRIU dumps it, and putting it on GPUs after a restore."""

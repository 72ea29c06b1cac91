"""Where a job runs: on a host, in a pod, or in a drill's isolation."""

"""Reports on Jobs, time slices, and the order in which to preempt."""

"""What makes a labelled workload run under the shim. Pure: objects in, objects out."""

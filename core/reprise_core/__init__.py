"""What the agent, the shim and the cluster's programs share."""

"""The process that carries out one checkpoint or restore, and outlives the agent if it must."""

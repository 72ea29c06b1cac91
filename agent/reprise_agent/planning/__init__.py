"""When to checkpoint, and where a checkpoint fits."""

"""Whether a checkpoint can be restored on a node, decided before a byte of it is read."""

"""Getting a CRIU that works on this node, and finding it again."""

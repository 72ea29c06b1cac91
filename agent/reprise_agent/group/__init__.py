"""Jobs with a part on each of several nodes: how the parts agree, and their network."""

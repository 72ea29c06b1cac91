"""Getting, probing and driving CRIU."""

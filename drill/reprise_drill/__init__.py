"""`reprise drill`: proof that a command, a stored checkpoint or a cluster would be restored."""

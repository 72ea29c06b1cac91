"""`reprise doctor`: what this node can do, and how to mend the rest."""

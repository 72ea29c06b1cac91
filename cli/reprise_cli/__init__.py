"""The `reprise` command: one module per verb."""

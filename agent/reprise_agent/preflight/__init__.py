"""Looking a running job over for what would break its checkpoint."""

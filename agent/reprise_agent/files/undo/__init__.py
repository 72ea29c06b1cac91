"""The undo log, by which a job's files go back after a crash. `native/undo` writes it."""

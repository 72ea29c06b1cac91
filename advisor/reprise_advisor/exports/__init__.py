"""From what `sacct` printed to one table, with a row for each run of a job."""

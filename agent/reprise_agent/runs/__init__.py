"""A job's record in the store, and the operations that advance it."""

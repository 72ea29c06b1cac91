"""Judging a trial against thresholds agreed before it. JSON keys: add, never rename."""

"""Advice that needs no running job."""

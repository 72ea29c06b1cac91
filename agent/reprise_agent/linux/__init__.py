"""Namespaces, cgroups, clocks and credentials."""

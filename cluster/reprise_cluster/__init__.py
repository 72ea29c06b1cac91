"""Kubernetes' side of Reprise that runs once for a cluster: admission and the controller."""

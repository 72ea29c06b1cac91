"""Kubernetes' API server, as the agent and the controller use it."""

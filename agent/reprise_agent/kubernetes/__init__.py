"""The agent on a Kubernetes node: whose pod a caller is in, and what the pod is told."""

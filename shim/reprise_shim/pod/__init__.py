"""The shim in a Kubernetes pod."""

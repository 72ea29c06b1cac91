"""A real Kubernetes with two nodes, without Docker, in a site whose network has no route out."""

from testbed.kubernetes.cluster import Kubernetes
from testbed.kubernetes.node import Node

__all__ = ["Kubernetes", "Node"]

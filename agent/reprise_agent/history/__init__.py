"""What happened to each job: its claims, checkpoints and end."""

from reprise_agent.history.catalog import Catalog
from reprise_agent.history.claim import Claim, Superseded
from reprise_agent.history.history import History
from reprise_agent.history.requests import CheckpointRequest

__all__ = ["Catalog", "CheckpointRequest", "Claim", "History", "Superseded"]

"""How fast a store may be used."""

from reprise_agent.pacing.paced import Paced

__all__ = ["Paced"]

"""When checkpoints are taken, and how fast."""

from typing import Annotated

from pydantic import BaseModel

from reprise_agent.options.values import Duration, Flag, Interval, Rate
from reprise_proto.v1.pacing_pb2 import PacingPolicy, PacingSite


class PacingOptions(BaseModel):
    time_limit: Annotated[
        Duration | None, Flag("Checkpoint and stop within this, such as 2h.", "TIME")
    ] = None
    grace: Annotated[
        Duration, Flag("The least time to leave before a scheduler's deadline.", "TIME")
    ] = 30.0
    every: Annotated[
        Interval | None, Flag("Checkpoint this often, and go on.", "TIME|auto|never")
    ] = None
    max_bandwidth: Annotated[
        Rate | None, Flag("The most to write or read, such as 200MB/s.", "RATE")
    ] = None

    def pacing_policy(self, *, scheduled: bool, elapsed: float) -> PacingPolicy:
        """`elapsed` is how long the run has lasted so far."""
        policy = PacingPolicy(grace_seconds=self.grace, max_bandwidth=self.max_bandwidth or 0)
        every = self.every or ("auto" if scheduled else "never")
        if every == "auto":
            policy.every_auto = True
        elif every != "never":
            policy.every_seconds = every
        if self.time_limit:
            policy.time_limit_seconds = self.time_limit - elapsed
        return policy

    def pacing_site(self) -> PacingSite:
        return PacingSite()

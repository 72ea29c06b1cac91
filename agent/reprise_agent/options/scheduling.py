"""Which job a run belongs to, and how it gets on with its scheduler."""

from typing import Annotated

from pydantic import BaseModel

from reprise_agent.options.values import Duration, Flag, Name, Switch, Text


class SchedulingOptions(BaseModel):
    name: Annotated[Name | None, Flag("What to know the job by.", "NAME")] = None
    fresh: Annotated[Switch, Flag("Drop the job's checkpoints and start from zero.")] = False
    source: Text | None = None
    agent_wait: Duration = 120.0

"""What of a job's surroundings goes with it."""

from typing import Annotated

from pydantic import BaseModel

from reprise_agent.options.values import AGENT_ONLY, PATH, Flag, Location, Switch
from reprise_proto.v1.process_pb2 import ProcessPolicy


class ProcessOptions(BaseModel):
    io_uring: Annotated[
        Switch, Flag("Allow io_uring and setuid programs. A ring cannot be saved.")
    ] = False

    cuda_checkpoint: Annotated[Location | None, PATH, AGENT_ONLY] = None
    gpu_memory_headroom: Annotated[Switch, AGENT_ONLY] = False

    def process_policy(self) -> ProcessPolicy:
        return ProcessPolicy()

"""What one user, and all together, may take of a node."""

from typing import Annotated

from reprise_core.options.fields import Options
from reprise_core.options.storage import Count
from reprise_core.options.values import AGENT_ONLY, Size


class LimitOptions(Options):
    quota_bytes: Annotated[Size | None, AGENT_ONLY] = None
    quota_jobs: Annotated[Count | None, AGENT_ONLY] = None
    max_checkpoints: Annotated[Count, AGENT_ONLY] = 8

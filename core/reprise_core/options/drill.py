"""What `reprise drill` tries, and where it reports."""

from typing import Annotated

from reprise_core.options.fields import Options, Parser
from reprise_core.options.values import PATH, Duration, Location, Names, Switch, Text, Texts


def _cluster(value: object) -> str:
    word = str(value).strip().lower()
    if word not in ("slurm", "kubernetes"):
        raise ValueError("expected slurm or kubernetes")
    return word


class DrillOptions(Options):
    junit: Annotated[Location | None, PATH] = None

    stored: Texts = ()
    all_stored: Switch = False
    run_for: Duration = 5.0

    cluster: Annotated[str, Parser(_cluster)] | None = None
    with_gpu: Switch = False
    queue_wait: Duration = 600.0
    nodes: Text | None = None
    partition: Names = ()
    namespace: Text | None = None

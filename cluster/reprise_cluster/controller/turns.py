"""Where a Job is in giving up its room. It is kept on the Job, so a new controller goes on."""

from typing import Literal

from pydantic import FiniteFloat, ValidationError

from reprise_cluster import marks
from reprise_cluster.controller.cluster_state import Job
from reprise_core.apiserver.objects import View

MOST_RIVALS = 50


class Turn(View):
    step: Literal["asked", "failed", "away", "over"]
    """A checkpoint was asked for; that failed; the Job is suspended; it is in the queue again."""
    at: FiniteFloat
    rivals: tuple[str, ...] = ()

    @classmethod
    def of(cls, job: Job) -> "Turn":
        try:
            return cls.model_validate_json(job.metadata.annotations.get(marks.TURN, ""))
        except ValidationError:
            return cls(step="over", at=0)

    @property
    def request(self) -> str:
        return f"slice-{self.at:.3f}"

    @property
    def written(self) -> dict[str, str]:
        return {marks.TURN: self.model_dump_json()}

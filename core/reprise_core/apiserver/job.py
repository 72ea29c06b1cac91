"""What admission, the agent and the controller read of a Job's spec."""

from typing import Any

from pydantic import Field

from reprise_core.apiserver.objects import View


class FailurePolicy(View):
    rules: list[dict[str, Any]] = Field([])


class JobSpec(View):
    completions: int = 1
    parallelism: int = 1
    completion_mode: str = ""
    suspend: bool = False
    pod_failure_policy: FailurePolicy = FailurePolicy()

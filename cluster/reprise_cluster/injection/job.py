"""Makes a Job count an eviction as neither a failure nor a success."""

from reprise_cluster.injection.editing import Json, entries, within
from reprise_cluster.validation import refusal, viewed
from reprise_core.apiserver import names
from reprise_core.apiserver.job import JobSpec


def excuse_evictions(spec: Json, usual_mode: str = "NonIndexed") -> list[str]:
    """Returns the warnings. No rule names the status 85, which a job may use for itself."""
    seen = viewed(JobSpec, spec, "the Job's spec")
    several = max(seen.completions, seen.parallelism) > 1
    if several and (seen.completion_mode or usual_mode) != "Indexed":
        raise refusal(
            "a Job with several pods and no index cannot tell whose checkpoint is whose.",
            "Set completionMode: Indexed.",
        )
    conditions = [
        {"type": kind, "status": "True"} for kind in ("DisruptionTarget", names.INTERRUPTED)
    ]
    excuse = {"action": "Ignore", "onPodConditions": conditions}
    rules = entries(within(spec, "podFailurePolicy"), "rules")
    if excuse not in seen.pod_failure_policy.rules:
        rules.insert(0, excuse)
    spec["podReplacementPolicy"] = "Failed"  # The only one that a failure policy allows.
    pod = spec["template"]["spec"]
    was, pod["restartPolicy"] = pod.get("restartPolicy"), "Never"
    changed = "restartPolicy is now Never, which Reprise needs: a failure gets a new pod"
    return [changed] if was == "OnFailure" else []

"""One label, on a workload or on its pods' template, and all that follows from it."""

import copy
from typing import Any

from pydantic import Field

from reprise_cluster.injection import options
from reprise_cluster.injection.editing import Json, within
from reprise_cluster.injection.job import excuse_evictions
from reprise_cluster.injection.kinds import DEPLOYMENT, Kind, found_at
from reprise_cluster.injection.pod import Shim, inject_pod
from reprise_cluster.validation import refusal, viewed
from reprise_core.apiserver import names
from reprise_core.apiserver.objects import View


class _Metadata(View):
    labels: dict[Any, Any] = Field({})
    annotations: dict[Any, Any] = Field({})
    owner_references: list[Any] = Field([])


def label_of(each: Json) -> bool | None:
    value = _metadata(each).labels.get(names.ENABLED)
    if value not in (None, "true", "false"):
        raise refusal(
            f"the label {names.ENABLED} cannot be {value!r}.", 'Write "true" or "false", in quotes.'
        )
    return None if value is None else value == "true"


def labels_in(workload: Json, kind: Kind) -> set[bool]:
    chains = _chains(workload, kind)
    return {label for chain in chains for each in chain if (label := label_of(each)) is not None}


def prepare(
    workload: Json, kind: Kind, shim: Shim, *, with_shim: bool, chooses: bool = True
) -> list[str]:
    """Hands the label and the options down to the templates, and returns the warnings.

    Without `with_shim` a template is only tried, so that a refusal comes now and to its author;
    each pod then gets the shim of the day when it is made. If it `chooses`, the template names its
    container, before which another webhook may put a sidecar into the pod.
    """
    warnings: list[str] = []
    for *outer, pod in _chains(workload, kind):
        labels = [label for each in (*outer, pod) if (label := label_of(each)) is not None]
        if not labels or not labels[-1]:
            continue
        for each in reversed(outer):
            annotations = _metadata(each).annotations
            warnings += options.unknown(annotations)
            for key in (key for key in options.OPTIONS if key in annotations):
                within(pod, "metadata", "annotations")[key] = annotations[key]
        within(pod, "metadata", "labels")[names.ENABLED] = "true"
        warnings += inject_pod(injected := pod if with_shim else copy.deepcopy(pod), shim)
        if chooses:
            chosen = injected["metadata"]["annotations"][names.CONTAINER]
            within(pod, "metadata", "annotations")[names.CONTAINER] = chosen
        if kind.of_jobs:
            within(outer[-1], "metadata", "labels")[names.ENABLED] = "true"
            warnings += excuse_evictions(outer[-1]["spec"], kind.job_mode)
        metadata = _metadata(pod)
        if kind is DEPLOYMENT and names.NAME in metadata.annotations:
            _refuse_replicas(workload)
        if not (
            kind.has_identity or metadata.owner_references or names.NAME in metadata.annotations
        ):
            warnings.append(f"without the annotation {names.NAME}, no later pod can continue this")
    return list(dict.fromkeys(warnings))


def _refuse_replicas(deployment: Json) -> None:
    if deployment["spec"].get("replicas") not in (None, 0, 1):
        raise refusal(
            f"a Deployment's replicas would share one {names.NAME}, and all but one wait for ever.",
            "Set replicas: 1, or use a StatefulSet.",
        )


def _chains(workload: Json, kind: Kind) -> list[list[Json]]:
    """For each pod's template: what holds it, outermost first, and then itself."""
    chains = [[workload, each] if kind.path else [each] for each in found_at(workload, kind.path)]
    if kind.of_jobs:
        return [[*chain, *found_at(chain[-1], "spec.template")] for chain in chains]
    return chains


def _metadata(each: Json) -> _Metadata:
    return viewed(_Metadata, each.get("metadata") or {}, "metadata")

"""A checkpoint moves the GPUs' memory into the job's own, where the memory limit counts it."""

import re
from collections.abc import Iterator, Mapping

from reprise_cluster import marks
from reprise_core.apiserver.pod import Container, PodSpec

_GIB = 1 << 30
_GPU = "nvidia.com/gpu"
_MEBIBYTES = "nvidia.com/gpu.memory"
_MODEL_LABELS = re.compile("accelerator|gpu")
_MODELS = {
    "t4": 16,
    "v100": 16,
    "l4": 24,
    "a10": 24,
    "a10g": 24,
    "a100": 40,
    "a40": 48,
    "l40": 48,
    "l40s": 48,
    "h100": 80,
    "h200": 141,
    "b200": 180,
}
"""GiB, for the smallest variant. A larger one has its size in its name."""


def shortfall(pod: PodSpec, container: Container, stated: int | None, usual: int) -> Iterator[str]:
    """A warning, if the limit is too low. `stated` and `usual` are bytes for each GPU."""
    limits = container.resources.limits
    count, limit = limits.get(_GPU), limits.get("memory", pod.resources.limits.get("memory"))
    each = stated or _selected(pod.node_selector)
    if count and limit and limit <= (needed := count * (each or usual)):
        guess = "" if each else f", unless {marks.GPU_MEMORY} says less"
        yield (
            f'the memory limit of "{container.name}", {float(limit / _GIB):.4g}Gi, cannot hold a '
            f"checkpoint of its GPU memory: allow {float(needed / _GIB):.4g}Gi more than the job "
            f"uses{guess}"
        )


def _selected(labels: Mapping[str, str]) -> int | None:
    if labels.get(_MEBIBYTES, "").isdecimal():
        return int(labels[_MEBIBYTES]) << 20
    values = [value for key, value in labels.items() if _MODEL_LABELS.search(key)]
    words = re.findall("[a-z0-9]+", " ".join(values).lower())
    sizes = [int(word[:-2]) for word in words if re.fullmatch("[0-9]+gb", word)]
    sizes += [_MODELS[word] for word in words if word in _MODELS]
    return sizes[0] * _GIB if sizes else None

"""Whether one node can stand in for another. Each rule refuses only what would break a job."""

import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from reprise_agent.compat.misfit import Misfit
from reprise_proto.v1.node_pb2 import Fingerprint


class Rule(NamedTuple):
    name: str
    difference: Callable[[Fingerprint, Fingerprint], str | None]
    """Given the checkpoint's node and this one: what breaks the rule, if anything."""
    reason: str


def misfits(saved: Fingerprint, here: Fingerprint) -> list[Misfit]:
    """Every rule that `here` breaks. Files are `file_misfits`'s business."""
    return [
        Misfit(rule.name, difference, rule.reason)
        for rule in RULES
        if (difference := rule.difference(saved, here))
    ]


def _architecture(saved: Fingerprint, here: Fingerprint) -> str | None:
    if saved.architecture and here.architecture and saved.architecture != here.architecture:
        return _contrast(saved.architecture, here.architecture)
    return None


def _cpu_features(saved: Fingerprint, here: Fingerprint) -> str | None:
    missing = sorted(set(saved.cpu_features) - set(here.cpu_features))
    if missing and here.cpu_features and not _architecture(saved, here):
        return f"this CPU lacks {', '.join(missing)}"
    return None


def _xsave_size(saved: Fingerprint, here: Fingerprint) -> str | None:
    # A smaller area fits in the room made for a larger one. Registers that it lacks show up as
    # missing features.
    if 0 < saved.xsave_bytes < here.xsave_bytes:
        return _contrast(f"{saved.xsave_bytes} bytes", here.xsave_bytes)
    return None


def _page_size(saved: Fingerprint, here: Fingerprint) -> str | None:
    if saved.page_bytes and here.page_bytes and saved.page_bytes != here.page_bytes:
        return _contrast(f"{saved.page_bytes} bytes", here.page_bytes)
    return None


def _kernel(saved: Fingerprint, here: Fingerprint) -> str | None:
    if () < _series(here.kernel) < _series(saved.kernel):
        return _contrast(f"Linux {saved.kernel}", here.kernel)
    return None


def _criu(saved: Fingerprint, here: Fingerprint) -> str | None:
    was, now = _dotted(saved.criu_version), _dotted(here.criu_version)
    if () < _series(now) < _series(was):
        return _contrast(f"CRIU {was}", now)
    return None


def _series(version: str) -> tuple[int, ...]:
    """The first two numbers. Releases within a series only mend."""
    match = re.match(r"([0-9]+)\.([0-9]+)", version)
    return tuple(map(int, match.groups())) if match else ()


def _dotted(version: Iterable[int]) -> str:
    return ".".join(map(str, version))


def _contrast(saved: object, here: object) -> str:
    return f"{saved} at the checkpoint, {here} here"


RULES = (
    Rule(
        "architecture",
        _architecture,
        "Machine code runs only on the architecture that it was built for.",
    ),
    Rule(
        "cpu-features",
        _cpu_features,
        "Libraries choose their instructions once, at start-up; a missing one kills the job.",
    ),
    Rule(
        "xsave-size",
        _xsave_size,
        "Programs measure the room for saved registers once, at start-up; more can overrun it.",
    ),
    Rule(
        "page-size",
        _page_size,
        "The image and the job's allocators are laid out in pages of the old size.",
    ),
    Rule(
        "kernel",
        _kernel,
        "An older kernel lacks system calls and vDSO functions that the job may have chosen.",
    ),
    Rule(
        "criu",
        _criu,
        "An older CRIU silently skips the parts of an image that it does not know.",
    ),
)

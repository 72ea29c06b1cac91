"""From what a user tells `reprise calibrate`, and what can be measured, to the formula's terms."""

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from reprise_advisor import probe
from reprise_advisor.grace import Terms, parse_count
from reprise_agent.linux.credentials import User
from reprise_agent.store.access import buckets_beside
from reprise_agent.store.location import open_store
from reprise_core.addresses import is_bucket
from reprise_core.options.pacing import lacks_unit
from reprise_core.settings import Settings
from reprise_proto.errors import Cause, RepriseError
from reprise_proto.units import parse_duration, parse_rate, parse_size
from reprise_proto.v1.record_pb2 import JobRecord

_BYTES_PER_PARAMETER = 2
_USUAL = {
    "optimizer_multiplier": 7.0,
    "nodes": 1.0,
    "contention": 0.7,
    "drain": 10.0,
    "barrier": 5.0,
    "cleanup": 10.0,
}


@dataclass(frozen=True)
class Calibration:
    terms: Terms
    origins: dict[str, str]
    """By flag: "given", "usual", "measured" or "job"."""


def calibrate(
    flags: Mapping[str, str | None], settings: Settings, store_flag: str | None
) -> Calibration:
    """`flags` are as typed, by their names with underscores. `settings.name` may name a job."""
    values = {flag: _parsed(flag, text) for flag, text in flags.items() if text is not None}
    if (sizes := len(values.keys() & {"model_size", "parameters"}) + bool(settings.name)) != 1:
        what = "the size is given more than once." if sizes else "the size is not given."
        raise _misuse(what, "Give one of --model-size, --parameters and a job's name.")
    if "parameters" in values:
        values["model_size"] = _BYTES_PER_PARAMETER * values.pop("parameters")
    origins = dict.fromkeys(values, "given")

    def fill(origin: str, **found: float) -> None:
        for flag in found.keys() - values.keys():
            values[flag], origins[flag] = found[flag], origin

    store = settings.store_location if store_flag else None
    if settings.name:
        if "optimizer_multiplier" in values:
            raise _misuse(
                "a job's size already includes its optimizer.", "Drop --optimizer-multiplier."
            )
        size, jobs_store = _job_size(settings, store_flag)
        fill("job", model_size=size * values.get("nodes", 1), optimizer_multiplier=0)
        store = None if "bandwidth" in values else jobs_store
    if store and not {"bandwidth", "contention"} <= values.keys():
        fill("measured", **_measured(store, settings)._asdict())
    if settings.store_bandwidth:
        fill("given", bandwidth=math.inf)  # The store's alone limits it.
    if "bandwidth" not in values:
        raise _misuse(
            "the bandwidth is unknown.", "Give --bandwidth, or --store to have it measured."
        )
    fill("usual", **_USUAL)
    terms = Terms(
        nodes=int(values.pop("nodes")),
        node_bandwidth=values.pop("bandwidth"),
        store_bandwidth=settings.store_bandwidth,
        **values,
    )
    return Calibration(terms, origins)


def _measured(store: str, settings: Settings) -> probe.Measurement:
    if is_bucket(store) and settings.site and os.geteuid():
        raise _misuse("only root can measure a site's bucket.", "Give --bandwidth instead.")
    opened = open_store(store, User.current(), buckets_beside(settings.key_file))
    return probe.measure(opened, os.geteuid())


def _job_size(settings: Settings, store_flag: str | None) -> tuple[int, str]:
    """The larger of its memory now and its newest image, and its store."""
    from reprise_shim import job_requests  # Loads gRPC, which the arithmetic does not need.

    name = job_requests.job_name(settings, store_flag)
    status = job_requests.status(settings, name)
    sizes = [checkpoint.logical_bytes for checkpoint in status.job.checkpoints[:1]]
    if status.init_pid:
        sizes.append(job_requests.inspect(settings, name).memory_bytes)
    if not sizes:
        running = status.job.state == JobRecord.RUNNING
        raise RepriseError(
            f'"{settings.name}" has no checkpoint and does not run here, so its size is unknown.',
            "Take one with `reprise checkpoint`." if running else "Ask again while it runs.",
        )
    return max(sizes), status.job.store


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise ValueError("expected a number") from None


_EXAMPLES = {"model_size": "GB", "parameters": "B", "bandwidth": "GB/s"}
_POSITIVE = (lambda value: 1 <= value < math.inf), "it is too small"
_ANY = (lambda value: True), ""
_RULES: dict[str, tuple[Callable[[str], float], Callable[[float], bool], str]] = {
    "model_size": (parse_size, *_POSITIVE),
    "parameters": (parse_count, *_POSITIVE),
    "bandwidth": (parse_rate, *_POSITIVE),
    "optimizer_multiplier": (_number, lambda m: 0 <= m <= 1000, "expected 0 to 1000"),
    "nodes": (_number, lambda n: 1 <= n <= 1e7 and n % 1 == 0, "expected a count of 1 or more"),
    "contention": (_number, lambda c: 1e-6 <= c <= 1, "expected more than 0 and at most 1"),
    "drain": (parse_duration, *_ANY),
    "barrier": (parse_duration, *_ANY),
    "cleanup": (parse_duration, *_ANY),
}


def _parsed(flag: str, text: str) -> float:
    parse, allowed, otherwise = _RULES[flag]
    try:
        if not allowed(value := parse(text)):
            raise ValueError(otherwise)
        if flag in _EXAMPLES and lacks_unit(text, value):
            raise ValueError(f"it needs a unit, as in {text.strip()}{_EXAMPLES[flag]}")
    except ValueError as error:
        raise _misuse(f"--{flag.replace('_', '-')} cannot be {text!r}: {error}.") from None
    return value


def _misuse(what: str, cure: str = "") -> RepriseError:
    return RepriseError(what, cure, Cause.INVALID_ARGUMENT)

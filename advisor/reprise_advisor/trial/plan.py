"""The plan: the candidates, and the thresholds that a centre agrees on before its trial."""

import difflib
import json
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PlainValidator, ValidationError

from reprise_advisor import unpacking
from reprise_core.options.trial import TrialOptions
from reprise_core.options.values import Duration, Switch
from reprise_proto.errors import Cause, RepriseError

CANDIDATES = 10

_LEAST_OF_BEST = 0.01
_PERCENT = re.compile(r"([-+]?[0-9]{1,4}(?:\.[0-9]+)?)\s?(?:%|points?)")
_THRESHOLDS = {
    "exposed_node_hours": (-50, "Of the candidates, per 30 days. At most:"),
    "exposed_gpu_hours": (-50, ""),
    "completion_time": (
        10,
        "The candidates' median, from first submission to completion. At most:",
    ),
    "completed_share": (-10, "The share of their work that completed, in points. At least:"),
    "wait": (25, "The median wait on the candidates' partitions. At most:"),
    "backfilled_share": (-10, "The share of jobs there that were backfilled, in points. At least:"),
    "long_qos_jobs": (-25, "Jobs in a long QOS, per 30 days. At most:"),
    "exception_requests": (-25, "From the centre's own list (--exceptions), per 30 days. At most:"),
    "exception_grants": (-25, ""),
}
CRITERIA = tuple(_THRESHOLDS)


def _percent(value: object) -> float:
    match = _PERCENT.fullmatch(str(value).strip().replace("\N{MINUS SIGN}", "-"))
    if not match or float(match[1]) < -100:
        raise ValueError('expected a change in quotes, with its sign, such as "-50%" or "+10%"')
    if float(match[1]) and match[1][0] not in "+-":
        raise ValueError(f'it could be a fall or a rise; write "-{match[1]}%" or "+{match[1]}%"')
    return float(match[1]) / 100


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)


class Candidate(_Strict):
    application: str
    user: str | None = None
    """Without one, everybody's."""
    job: str | None = None
    """An anonymized plan's names are aliases, so one of its jobs says who is meant."""


class Plan(_Strict):
    version: Literal[1] = 1
    anonymized: Switch = False
    resubmit_within: Duration | None = None
    long_qos: tuple[str, ...] = ()
    thresholds: dict[str, Annotated[float, PlainValidator(_percent)]] = Field(default_factory=dict)
    candidates: tuple[Candidate, ...] = ()


def write_plan(path: Path, findings: dict[str, Any], options: TrialOptions) -> None:
    if not findings["candidates"]:
        raise RepriseError(
            "there is no candidate to write a plan for.",
            "A candidate needs a job that timed out or was preempted, and the columns State and "
            "JobName.",
        )
    text = "\n".join(_lines(findings, options)) + "\n"
    if path.is_file() and path.read_bytes() not in (b"", text.encode(errors="replace")):
        raise RepriseError(
            f"{path} exists, and may hold thresholds that were agreed.",
            "Remove it, or name another file with --plan.",
            Cause.ALREADY_EXISTS,
        )
    with unpacking.writing(path) as file:
        file.write(text)


def candidates_of(findings: dict[str, Any]) -> list[dict[str, Any]]:
    ranked = findings["candidates"] or []
    best = ([each for each in ranked if not each["interactive"]] or ranked)[:CANDIDATES]
    return [each for each in best if each["score"] >= _LEAST_OF_BEST * best[0]["score"]]


def _lines(findings: dict[str, Any], options: TrialOptions) -> Iterator[str]:
    yield "# Agree on this plan before the trial. Afterwards:"
    yield "#   reprise compare BEFORE AFTER --plan THIS_FILE"
    yield "version = 1"
    if options.anonymize:
        yield "anonymized = true"
    yield f'resubmit_within = "{options.resubmit_within / 3600:g}h"'
    if options.long_qos and not options.anonymize:
        yield f"long_qos = [{', '.join(map(_quoted, options.long_qos))}]"
    yield "\n# Each is a change from before to after. Delete a line to leave it unjudged."
    yield "[thresholds]"
    present = {
        "exposed_gpu_hours": findings["exposed_gpu_hours"],
        "long_qos_jobs": findings["long_qos"] and findings["long_qos"]["allocations"],
    }
    for key, (percent, comment) in _THRESHOLDS.items():
        if present.get(key, True):
            yield from [f"# {comment}"] if comment else []
            yield f'{key} = "{percent:+}%"'
    yield "\n# Delete the candidates that will not take part, or add some."
    for candidate in candidates_of(findings):
        yield "\n[[candidates]]"
        yield f"# {candidate['reason']}"
        yield from (f"#   {question}" for question in candidate["questions"])
        for key in ("application", "user", *(["job"] if options.anonymize else [])):
            if candidate[key] and (key != "user" or findings["users"] is not None):
                yield f"{key} = {_quoted(candidate[key])}"


def _quoted(text: str) -> str:
    escaped = (
        c if c.isprintable() else f"\\U{ord(c):08x}" for c in json.dumps(text, ensure_ascii=False)
    )
    return "".join(escaped)


def read_plan(path: Path) -> Plan:
    texts: list[str] = []
    unpacking.read_each(path, lambda _, file: texts.append(file.read()))
    try:
        values = _spelt(tomllib.loads("".join(texts)))
        plan = Plan.model_validate(values)
    except tomllib.TOMLDecodeError as error:
        raise _refusal(path, f"it is not valid TOML: {error}") from None
    except ValidationError as error:
        first = error.errors()[0]
        place = " ".join(str(part + 1 if isinstance(part, int) else part) for part in first["loc"])
        reason = (
            first["msg"]
            .removeprefix("Value error, ")
            .replace("Extra inputs are not permitted", "no such key")
        )
        raise _refusal(path, f"{place}: {reason}") from None
    for key in plan.thresholds.keys() - CRITERIA:
        nearest = difflib.get_close_matches(key, CRITERIA, 1, 0)[0]
        raise _refusal(path, f"there is no threshold {key}; the nearest is {nearest}")
    if not plan.candidates or not plan.thresholds:
        raise _refusal(path, "it needs [thresholds] and [[candidates]]")
    return plan


def _spelt(value: Any) -> Any:
    """As in Reprise's other files, a key's case and dashes do not matter."""
    if isinstance(value, dict):
        return {key.lower().replace("-", "_"): _spelt(item) for key, item in value.items()}
    return list(map(_spelt, value)) if isinstance(value, list) else value


def _refusal(path: Path, why: str) -> RepriseError:
    return RepriseError(
        f"the plan {path} cannot be used: {why}.",
        "`reprise screen BEFORE --plan FILE` writes one to begin from.",
        Cause.INVALID_ARGUMENT,
    )

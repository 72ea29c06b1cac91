"""`reprise inject`: admission's work, on a file.

Scalars keep their spelling, since Kubernetes and YAML 1.2 disagree on what `yes` or `0644` is.
"""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from reprise_cluster.injection.editing import Json, within
from reprise_cluster.injection.kinds import Kind, kind_of
from reprise_cluster.injection.pod import Shim
from reprise_cluster.injection.workload import label_of, labels_in, prepare
from reprise_cluster.validation import refusal
from reprise_core.apiserver import names
from reprise_proto.errors import RepriseError

_MOST_VALUES = 1_000_000
_LABEL = f'{names.ENABLED}: "true"'


@dataclass(frozen=True)
class Injected:
    text: str
    warnings: list[str]


def inject_manifests(data: bytes, origin: str, shim: Shim) -> Injected:
    """Injects the workloads that have the label or, if none has, the only one that there is."""
    yaml = YAML()
    yaml.preserve_quotes, yaml.explicit_start, yaml.width = True, True, 1 << 30
    yaml.indent(mapping=2, sequence=4, offset=2)
    try:
        documents = [
            _unshared(each, set(), [0]) for each in yaml.load_all(data) if each is not None
        ]
        warnings = _inject([*_objects(documents)], shim)
    except MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}," if error.problem_mark else ""
        raise refusal(f"{origin}{line} is not valid YAML: {error.problem}.") from None
    except (YAMLError, ValueError, RecursionError) as error:
        raise refusal(f"{origin} is not valid YAML: {str(error).splitlines()[0]}.") from None
    except RepriseError as error:
        raise refusal(f"{origin}: {error.what}", error.cure) from None
    for each in documents:
        if isinstance(each, CommentedMap):
            each.fa.set_block_style()  # kubectl refuses JSON that follows `---` on its line.
    text = io.StringIO()
    yaml.dump_all(documents, text)
    return Injected(text.getvalue(), warnings)


def _inject(objects: list[Json], shim: Shim) -> list[str]:
    workloads: list[tuple[Json, Kind, set[bool]]] = []
    for each in objects:
        with _about(each):
            if kind := kind_of(each["apiVersion"], each["kind"]):
                workloads.append((each, kind, labels_in(each, kind)))
            elif label_of(each):
                raise refusal(
                    "it has the label, but no pod template that Reprise knows of.",
                    "Leave it to admission: label the pods that it makes.",
                )
    chosen = [(each, kind) for each, kind, labels in workloads if True in labels]
    if not chosen:
        unmarked = [(each, kind) for each, kind, labels in workloads if not labels]
        if len(unmarked) != 1:
            found = ", ".join(_title(each) for each, _ in unmarked) or "a Job or another workload"
            raise refusal("nothing in it has Reprise's label.", f"Put {_LABEL} on {found}.")
        chosen = unmarked
        within(chosen[0][0], "metadata", "labels")[names.ENABLED] = "true"
    warnings = []
    for each, kind in chosen:
        with _about(each):
            warnings += [f"{_title(each)}: {w}" for w in prepare(each, kind, shim, with_shim=True)]
    return warnings


def _objects(documents: list[Any]) -> Iterator[Json]:
    for number, each in enumerate(documents, 1):
        if not isinstance(each, dict) or not {"apiVersion", "kind"} <= each.keys():
            raise refusal(f"document {number} is not a Kubernetes object with apiVersion and kind.")
        if str(each["kind"]).endswith("List") and isinstance(each.get("items"), list):
            yield from _objects(each["items"])
        else:
            yield each


def _unshared(value: Any, seen: set[int], count: list[int]) -> Any:
    """With a copy for each alias, or a change to one container would reach its twins."""
    count[0] += 1
    if count[0] > _MOST_VALUES:
        raise ValueError("its aliases expand without end")
    if not isinstance(value, dict | list):
        return value
    shared = id(value) in seen or getattr(value, "merge", None)
    seen.add(id(value))
    if shared:
        value = dict(value.items()) if isinstance(value, dict) else list(value)
    for key, child in list(value.items() if isinstance(value, dict) else enumerate(value)):
        if (own := _unshared(child, seen, count)) is not child:
            value[key] = own
    return value


@contextmanager
def _about(each: Json) -> Iterator[None]:
    try:
        yield
    except RepriseError as error:
        raise refusal(f"{_title(each)}: {error.what}", error.cure) from None


def _title(each: Json) -> str:
    metadata = each["metadata"] if isinstance(each.get("metadata"), dict) else {}
    return f"{each['kind']} {metadata.get('name') or metadata.get('generateName') or ''}".strip()

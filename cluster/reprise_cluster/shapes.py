"""What admission and the controller read of pods and Jobs."""

import re
from fractions import Fraction
from typing import Annotated, Any, TypeVar

from pydantic import Field, PlainValidator, ValidationError, model_validator

from reprise_core.apiserver.objects import Object, Status, View
from reprise_proto.errors import Cause, RepriseError

V = TypeVar("V", bound=View)

_QUANTITY = re.compile(r"\+?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]{1,2}|[KMGTPE]i|[numkMGTPE])?")
_SCALES = {unit: Fraction(1000) ** power for power, unit in enumerate("num kMGTPE", -3)}
_SCALES |= {f"{unit}i": Fraction(1024**power) for power, unit in enumerate("KMGTPE", 1)}


def parse_quantity(value: object) -> Fraction:
    if not (match := _QUANTITY.fullmatch(str(value).strip())):
        raise ValueError(f"{value!r} is not a quantity such as 2, 500m or 16Gi")
    number, unit = match[1], match[2] or ""
    return Fraction(number) * _SCALES[unit] if unit in _SCALES else Fraction(number + unit)


Quantity = Annotated[Fraction, PlainValidator(parse_quantity)]


class Shape(View):
    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, given: Any) -> Any:
        is_map = isinstance(given, dict)
        return (
            {key: value for key, value in given.items() if value is not None} if is_map else given
        )


class Resources(Shape):
    requests: dict[str, Quantity] = Field({})
    limits: dict[str, Quantity] = Field({})


class Capabilities(Shape):
    add: list[str] = Field([])


class Rights(Shape):
    privileged: bool = False
    run_as_user: int | None = None
    capabilities: Capabilities = Capabilities()


class Named(Shape):
    name: str


class Port(Shape):
    name: str = ""
    container_port: int


class Mount(Named):
    mount_path: str


class Action(Shape):
    command: list[str] = Field([])
    port: int | str = 0


class Probe(Shape):
    exec: Action | None = None
    http_get: Action | None = None
    tcp_socket: Action | None = None
    timeout_seconds: int = 1


class Container(Named):
    image: str = ""
    command: list[str] = Field([])
    env: list[Named] = Field([])
    ports: list[Port] = Field([])
    volume_mounts: list[Mount] = Field([])
    resources: Resources = Resources()
    security_context: Rights = Rights()
    liveness_probe: Probe | None = None
    startup_probe: Probe | None = None


class PodSpec(Shape):
    containers: list[Container] = Field(min_length=1)
    init_containers: list[Container] = Field([])
    volumes: list[Named] = Field([])
    node_name: str = ""
    node_selector: dict[str, str] = Field({})
    priority: int = 0
    host_pid: bool = Field(False, alias="hostPID")
    host_users: bool = True
    security_context: Rights = Rights()
    resources: Resources = Resources()


class PodStatus(Status):
    phase: str = ""


class Pod(Object):
    spec: PodSpec
    status: PodStatus = PodStatus()

    @property
    def has_ended(self) -> bool:
        return self.status.phase in ("Succeeded", "Failed")


class FailurePolicy(Shape):
    rules: list[dict[str, Any]] = Field([])


class JobSpec(Shape):
    completions: int = 1
    parallelism: int = 1
    completion_mode: str = ""
    suspend: bool = False
    pod_failure_policy: FailurePolicy = FailurePolicy()


def viewed(shape: type[V], given: object, what: str) -> V:
    """For what a person wrote. `what` is where it is, such as "spec"."""
    try:
        return shape.model_validate(given)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, (what, *first["loc"])))
        reason = first["msg"].removeprefix("Value error, ").partition(" or instance of")[0]
        cure = "Put it in quotes." if first["type"] == "string_type" else ""
        raise refusal(f"{where}: {reason[0].lower()}{reason[1:]}.", cure) from None


def refusal(what: str, cure: str = "") -> RepriseError:
    return RepriseError(what, cure, Cause.INVALID_ARGUMENT)

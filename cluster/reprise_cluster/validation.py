"""Checking what a person wrote in a manifest, and refusing it in their terms."""

from typing import TypeVar

from pydantic import ValidationError

from reprise_core.apiserver.objects import View
from reprise_proto.errors import Cause, RepriseError

V = TypeVar("V", bound=View)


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

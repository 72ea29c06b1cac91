"""Mistakes on a command line, which read the same with Typer and without."""

from reprise_proto.errors import Cause, RepriseError


def flag_for_a_value(option: str, flag: str) -> RepriseError:
    cure = f"Give it one. If you mean {flag}, write {option}={flag}"
    return RepriseError(f"{option} has no value.", cure, Cause.INVALID_ARGUMENT)

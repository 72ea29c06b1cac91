"""Errors as they travel in messages."""

from reprise_proto.errors import Cause, RepriseError
from reprise_proto.v1.agent_pb2 import Problem


def printable(text: str) -> str:
    """A message must be UTF-8, and the file names in it need not be."""
    return text.encode(errors="backslashreplace").decode()


def to_problem(error: RepriseError) -> Problem:
    return Problem(what=printable(error.what), cure=printable(error.cure), cause=error.cause.name)


def from_problem(problem: Problem) -> RepriseError:
    return RepriseError(problem.what, problem.cure, cause_named(problem.cause))


def cause_named(name: str) -> Cause:
    return Cause.__members__.get(name, Cause.INTERNAL)

"""The one error that users see."""

import enum

EXIT_STOPPED = 85
"""The job was checkpointed and stopped."""

EXIT_REFUSED = 125
"""Reprise itself failed or refused."""


def shell_status(code: int) -> int:
    """From Python's, which is -N for the signal N."""
    return 128 - code if code < 0 else code


class Cause(enum.Enum):
    """What kind of trouble it is. The names are gRPC's status codes, and travel as those."""

    INVALID_ARGUMENT = enum.auto()
    FAILED_PRECONDITION = enum.auto()
    NOT_FOUND = enum.auto()
    ALREADY_EXISTS = enum.auto()
    PERMISSION_DENIED = enum.auto()
    UNAUTHENTICATED = enum.auto()
    RESOURCE_EXHAUSTED = enum.auto()
    DEADLINE_EXCEEDED = enum.auto()
    ABORTED = enum.auto()
    DATA_LOSS = enum.auto()
    UNAVAILABLE = enum.auto()
    INTERNAL = enum.auto()
    OUT_OF_RANGE = enum.auto()
    CANCELLED = enum.auto()


class RepriseError(Exception):
    """Something went wrong that a person can act on: what happened, then what to do."""

    def __init__(self, what: str, cure: str = "", cause: Cause = Cause.FAILED_PRECONDITION) -> None:
        super().__init__(what, cure, cause)
        self.what = what
        self.cure = cure
        self.cause = cause

    def __str__(self) -> str:
        return f"{self.what}\n{self.cure}" if self.cure else self.what


class Again(RepriseError):
    """A try has failed, and another may succeed."""

    @classmethod
    def of(cls, error: RepriseError) -> "Again":
        return cls(error.what, error.cure, error.cause)

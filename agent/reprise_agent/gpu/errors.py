"""The two GPU failures that the caller must act on, beyond reporting them."""

from reprise_proto.errors import RepriseError


class Wrecked(RepriseError):
    """The driver could not give a process its GPU back. End the job and restore it."""


class RetryRestore(RepriseError):
    """The restored processes are spoiled for good, but the stored image is not."""

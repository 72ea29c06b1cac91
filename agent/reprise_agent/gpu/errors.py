"""The GPU failures that the caller must act on, beyond reporting them."""

from reprise_proto.errors import RepriseError

WRECK_CURE = "The job cannot go on from here, only from its last checkpoint."


class Wrecked(RepriseError):
    """The driver could not give a process its GPU back, or CRIU died in it.

    End the job and restore it.
    """


class RetryCheckpoint(RepriseError):
    """A process opened a GPU too late to be suspended. The job runs on; try again at once."""


class RetryRestore(RepriseError):
    """The restored processes are spoiled for good, but the stored image is not."""

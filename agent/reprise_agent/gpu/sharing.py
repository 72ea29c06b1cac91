"""NCCL ranks that share a GPU, which a checkpoint would kill.

Driver 580 cannot preempt a kernel of a process that it has restored. A collective's kernel runs
until its peers' have, so it keeps them off a GPU that they share, until the driver ends it.
"""

from collections import defaultdict
from collections.abc import Iterable

from reprise_proto.errors import RepriseError
from reprise_proto.v1.gpu_pb2 import NcclReading


def shared_gpu(processes: Iterable[NcclReading.Process]) -> RepriseError | None:
    """It goes by numbers, since ranks often have an idle context on each other's GPUs."""
    communicators: dict[int, list[NcclReading.Process]] = defaultdict(list)
    for process in (process for process in processes if process.gpus):
        for name in {member.communicator for member in process.members if not member.ended}:
            communicators[name].append(process)
    for ranks in communicators.values():
        if (gpus := len({uuid for rank in ranks for uuid in rank.gpus})) < len(ranks):
            return RepriseError(
                f"{ranks[0].label} has an NCCL communicator whose {len(ranks)} processes share "
                f"{gpus} GPU{'s' * (gpus > 1)}, and would not survive a checkpoint.",
                "Give each rank a GPU of its own. Or let the job save its own checkpoints, and "
                "use --notify to warn it in time.",
            )
    return None

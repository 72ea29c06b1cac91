"""The supplement of a frozen job."""

from reprise_agent.criu.dump import Dump
from reprise_agent.supplement import cpu_time, eventfds, ptys, sockets
from reprise_agent.supplement.losses import refuse_losses
from reprise_proto.v1.criu_pb2 import File
from reprise_proto.v1.supplement_pb2 import Supplement

STREAM = "reprise-supplement"


def capture(pids: list[int], files: list[File], dump: Dump, shut: set[int]) -> Supplement:
    """`shut` are the inodes of the sockets whose FIN the image lacks."""
    refuse_losses(pids, files)
    return Supplement(
        sockets=sockets.capture(pids, files, shut),
        semaphores=eventfds.semaphores(pids),
        ptys=ptys.capture(pids),
        cpu_times=cpu_time.capture(pids),
        removed_segments=[found.id for found in dump.system_v if found.removed],
    )

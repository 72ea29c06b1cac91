"""Giving a restored job the limits and restrictions of its new allocation."""

import os
from collections.abc import Sequence

from reprise_agent.criu.images import Edited, Image
from reprise_agent.image.reader import Reader
from reprise_agent.linux.entry import privileged
from reprise_core.linux import processes
from reprise_core.linux.processes import Process
from reprise_proto.v1.criu_pb2 import Core, Credentials

Limit = tuple[int, int]


def follow_shim(shim: Process, init_pid: int, reader: Reader, image: Edited) -> None:
    """Init never changes its own, so they tell which ones a process chose for itself."""
    init = Image.parse(reader.read_bytes(f"core-{init_pid}.img"), Core, most=1).entries[0].task
    inherited = [(limit.soft, limit.hard) for limit in init.limits.limits]
    offered, score = processes.limits(shim.pid), processes.oom_score(shim.pid)
    status, niceness = processes.status(shim.pid), os.getpriority(os.PRIO_PROCESS, shim.pid)

    def edit(core: Core) -> None:
        for limit, old, new in zip(core.task.limits.limits, inherited, offered, strict=False):
            limit.soft, limit.hard = renewed((limit.soft, limit.hard), old, new)
        if core.HasField("task") and core.task.oom_score_adj == init.oom_score_adj:
            core.task.oom_score_adj = score
        if core.HasField("thread"):
            core.thread.niceness = max(core.thread.niceness, niceness)
            if privileged():  # Otherwise CRIU has inherited them from the shim.
                _restrict(core.thread.credentials, status)

    image.edit_first("core-", Core, edit)


def _restrict(credentials: Credentials, shim: dict[str, list[str]]) -> None:
    allowed = int(shim["CapBnd"][0], 16)
    credentials.bounds[:] = [word & allowed >> 32 * n for n, word in enumerate(credentials.bounds)]
    if shim["NoNewPrivs"] != ["0"]:
        credentials.no_new_privs = 1


def renewed(own: Limit, old: Limit, new: Sequence[int]) -> Limit:
    hard = new[1] if own[1] == old[1] else min(own[1], new[1])
    return min(hard, new[0] if own[0] == old[0] else own[0]), hard

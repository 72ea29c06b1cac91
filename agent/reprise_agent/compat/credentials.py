"""Whether a restore would give a job groups, or lift filters, that its user lacks now."""

import os

from reprise_agent.compat.misfit import Misfit
from reprise_agent.linux.credentials import User
from reprise_agent.linux.entry import privileged
from reprise_core.linux import processes
from reprise_core.linux.processes import Process
from reprise_proto.v1.process_pb2 import ProcessState


def identity_misfits(state: ProcessState, user: User) -> list[Misfit]:
    misfits = []
    had, has = {state.gid, *state.groups}, {user.gid, *user.groups}
    if lost := [] if user.all_powerful else sorted(had - has):
        reason = "A restore gives nobody a group back."
        misfits.append(Misfit("groups", f"the job had the groups {lost}, and you do not", reason))
    if not privileged() and state.gid != os.getegid():
        reason = "Without a site agent only the current group can be mapped; use `newgrp`."
        misfits.append(Misfit("groups", f"the job's primary group was {state.gid}", reason))
    return misfits


def filter_misfits(state: ProcessState, beside: Process) -> list[Misfit]:
    """A restored job has its old filters and the agent's. Nothing can copy its new shim's."""
    gets = max(state.seccomp_filters, processes.seccomp_filters(os.getpid()))
    if not state.HasField("seccomp_filters") or processes.seccomp_filters(beside.pid) <= gets:
        return []
    difference = "you are under a seccomp filter that the job was not"
    return [Misfit("seccomp", difference, "A restore lets nobody out of a filter.")]

"""Having CRIU make the job's processes again, from an image that is adapted to this node."""

import contextlib
from collections.abc import Iterable, Iterator
from functools import partial

from reprise_agent.apptainer.containers import reopen
from reprise_agent.criu import channels, limits, sockets, system_v, terminals
from reprise_agent.criu.bulk import Bulk
from reprise_agent.criu.images import FILES, TREE, Edited, Image
from reprise_agent.criu.invocation import CriuFailed
from reprise_agent.criu.orphans import give_own_sessions
from reprise_agent.criu.program import SYS_CHROOT
from reprise_agent.criu.reservations import split_vast
from reprise_agent.criu.restore import Restored, restored
from reprise_agent.criu.seccomp import drop_trap
from reprise_agent.criu.tree import former_self
from reprise_agent.files import carry
from reprise_agent.files.containers import name_in_container
from reprise_agent.files.restored import RestoredFiles
from reprise_agent.group.network import JobNetwork
from reprise_agent.image.reader import Reader
from reprise_agent.linux.entry import SHARED_NAMESPACES, Entry, privileged
from reprise_agent.supplement import host_names
from reprise_agent.supplement.restored import RestoredSupplement
from reprise_agent.worker.failures import explained
from reprise_agent.worker.filling import Filling
from reprise_agent.worker.task import Task
from reprise_core.linux.native import CONTROL_FD
from reprise_core.linux.processes import Process
from reprise_proto.errors import Again, Cause
from reprise_proto.v1 import criu_pb2
from reprise_proto.v1.criu_pb2 import File, Memory
from reprise_proto.v1.gpu_pb2 import GpuState


@contextlib.contextmanager
def held(
    task: Task,
    reader: Reader,
    files: RestoredFiles,
    network: JobNetwork | None,
    for_gpus: list[str],
    staged: Iterable[GpuState.Staged],
) -> Iterator[tuple[Restored, Filling]]:
    job, state = task.job, reader.manifest.parts[0].process

    def furnish(keeper: Process) -> None:
        reopen(job, keeper, files.containers.containers, task.descriptors[str(CONTROL_FD)])
        files.furnish(keeper)

    with (
        Entry(former_self(state, job.user)) as entry,
        RestoredSupplement(reader) as supplement,
        contextlib.ExitStack() as stack,
    ):
        _lead_in(task, entry, files, network, supplement.saved.former_hosts)
        try:
            with task.phase("restore"), files.nameless_files_named():
                image, bulk = _adapted(task, reader, files, supplement, entry, network)
                inherited = channels.replacements(state, task.descriptors) | supplement.inherited
                arguments = [*carry.RESTORE_ARGUMENTS, *sockets.ARGUMENTS, *for_gpus]
                if profile := task.sandbox.apparmor_profile():
                    arguments.append(f"--lsm-profile=apparmor:{profile}")
                arguments += [f"--inherit-fd=fd[{fd}]:{key}" for key, fd in inherited.items()]
                tree = stack.enter_context(
                    restored(
                        *(task.toolkit, entry, state, arguments, [*inherited.values()], image),
                        *(task.moved, furnish, partial(system_v.copy_limits, job.place)),
                    )
                )
                (filling := Filling(task, reader, bulk, staged)).fill(tree.init)
                supplement.apply(tree.init)
                channels.refill(state, task.descriptors, job.user)
            yield tree, filling
        except CriuFailed as failure:
            # It may have been killed, which is no reason to go back to an older checkpoint.
            told = explained(task, failure)
            raise told if told.cause is Cause.DEADLINE_EXCEEDED else Again.of(told) from None


def _lead_in(
    task: Task, entry: Entry, files: RestoredFiles, network: JobNetwork | None, former_hosts: str
) -> None:
    entry.join_cgroups(task.job.shim)
    entry.copy_limits(task.job.shim)
    entry.join_namespaces(task.job.shim, SHARED_NAMESPACES)
    if network:
        network.enter(entry)
    if not privileged():
        entry.make_user_namespace()
    entry.mount_private(task.sandbox.private_folder)
    if files.containers.containers:
        entry.keep_capabilities([SYS_CHROOT])
    for old, new in files.moved.items():
        entry.alias_folder(old, new)
    if former_hosts and (lines := host_names.elsewhere(former_hosts, task.sandbox.hosts()[0])):
        task.sandbox.answer_to(lines, entry)


def _adapted(
    task: Task,
    reader: Reader,
    files: RestoredFiles,
    supplement: RestoredSupplement,
    entry: Entry,
    network: JobNetwork | None,
) -> tuple[Edited, Bulk]:
    state = reader.manifest.parts[0].process
    image, listed = Edited(reader), Image.parse(reader.read_bytes(FILES), File)
    files.edit(listed.entries, image)
    supplement.edit(listed.entries, image)
    if not (network and network.has_addresses):
        sockets.rehome(task.job.place, task.peers.is_peer, listed.entries)
    sockets.rename_cuda_listeners(listed.entries)
    files.make_folders(sockets.own_paths(entry.user, listed.entries))
    terminals.adapt(reader, listed.entries, image, entry)
    name_in_container(files.containers, listed.entries)
    image.replace(FILES, bytes(listed))
    limits.follow_shim(task.job.shim, state.init_pid, reader, image)
    image.edit_first("mm-", Memory, split_vast)
    tree = Image.parse(reader.read_bytes(TREE), criu_pb2.Process)
    give_own_sessions(tree.entries)
    image.replace(TREE, bytes(tree))
    if state.trapped:
        drop_trap(reader, image)
    (bulk := Bulk(reader, listed.entries)).take_out(image)
    return image, bulk

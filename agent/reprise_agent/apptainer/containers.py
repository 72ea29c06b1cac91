"""A container's life: it is opened when the job asks, and again at each restore."""

import contextlib
import os
import signal
from collections.abc import Iterable, Sequence

from reprise_agent.apptainer import holder, mounting
from reprise_agent.apptainer.holder import Holder
from reprise_agent.compat.identity import identify, opened
from reprise_agent.files.view import View, shown, view_of
from reprise_agent.job import Job
from reprise_agent.linux.credentials import acting_as
from reprise_agent.linux.entry import namespace
from reprise_core.linux.mounts import mounts
from reprise_core.linux.processes import Process
from reprise_proto.errors import RepriseError
from reprise_proto.v1.apptainer_pb2 import JobContainer
from reprise_proto.v1.node_pb2 import MappedFile

_MOST_MOUNTS = 2000
_END_SECONDS = 30
_TEMPORARY = (b"APPTAINER_TMPDIR", b"SINGULARITY_TMPDIR", b"TMPDIR")


def open_container(job: Job, beside: Process, container: JobContainer, lifeline: int) -> Holder:
    """In the namespaces of `beside`. Raises for one that a restore could not make again."""
    container.ClearField("holder_pid")
    with view_of(beside.pid, job.user) as view:
        try:
            container.unpacked = _new_folder(view, container.order.variables)
            held = holder.start(job, beside, container, lifeline)
            container.holder_pid, container.holder_started = held.process.pid, held.process.started
            view.remove_if_empty(container.unpacked)
            _refuse_unsavable(job, held.process, beside)
            _check_image(job, beside, container, held)
            mounting.attach(held.process, beside, job.user, container.root)
            if not view.entries(container.root):
                raise RepriseError(
                    "its root directory is closed to all but Apptainer's own user namespace.",
                    "Leave out --underlay, or add --unsquash.",
                )
            job.journal.save_container(container)
        except BaseException as error:
            close_container(job, beside, container)
            if isinstance(error, OSError):
                raise RepriseError(f"its mounts cannot be shown to the job: {error}.") from None
            raise
    return held


def reopen(job: Job, keeper: Process, containers: Sequence[JobContainer], lifeline: int) -> None:
    for container in containers[:1]:
        mounting.hide_others(keeper, job.user, container.root)
    for container in containers:
        container.restored = True
        try:
            open_container(job, keeper, container, lifeline)
        except RepriseError as error:
            image = shown(container.order.command[-1])
            what = f"its container of {image} cannot be made again: {error.what}"
            raise RepriseError(what, error.cure, error.cause) from None


def close_container(job: Job, beside: Process, container: JobContainer) -> None:
    job.journal.drop_container(container)
    if beside.alive() or not container.restored:  # Or its path may be another copy's here.
        mounting.detach(beside, container.root)
    if (process := Process(container.holder_pid, container.holder_started)).alive():
        with contextlib.suppress(ProcessLookupError):
            os.kill(process.pid, signal.SIGKILL)
        process.wait(_END_SECONDS)
    # Apptainer removes what it has unpacked, unless it was killed with the job.
    pid = next((each.pid for each in (beside, job.shim) if each.alive()), os.getpid())
    for _ in range(2) if container.unpacked else ():  # It may be at work there itself.
        with contextlib.suppress(OSError), view_of(pid, job.user) as view:
            view.remove_tree(container.unpacked)


def _new_folder(view: View, variables: Iterable[bytes]) -> bytes:
    """Under a name that does not travel with the job."""
    given = dict(entry.partition(b"=")[::2] for entry in variables)
    wanted = (given[name] for name in _TEMPORARY if given.get(name, b"").startswith(b"/"))
    folder = next(filter(view.may_write, wanted), b"/tmp")
    view.make_folders(path := b"%s/.reprise-%s" % (folder, os.urandom(8).hex().encode()))
    return path


def _refuse_unsavable(job: Job, process: Process, beside: Process) -> None:
    own = mounts(process=process.pid)
    if len(own) > _MOST_MOUNTS:
        raise RepriseError(f"it has more than {_MOST_MOUNTS} mounts.", "Bind fewer paths.")
    if next(mount for mount in own if str(mount.point) == "/").writable:
        raise RepriseError(
            "its root directory can be written, and those changes would be lost.",
            "Leave out --writable, --writable-tmpfs, --compat and --overlay, and bind folders.",
        )
    if any(namespace(process.pid, kind) != namespace(beside.pid, kind) for kind in ("net", "uts")):
        raise RepriseError(
            "it has a network or a host name of its own.", "Leave out --net, --uts and --hostname."
        )
    with open(f"/proc/{process.pid}/uid_map") as ids:
        if ids.read().split()[:2] != [str(job.user.uid)] * 2:
            raise RepriseError("its user is not the job's.", "Leave out --fakeroot.")


def _check_image(job: Job, beside: Process, container: JobContainer, held: Holder) -> None:
    told = dict(entry.partition(b"=")[::2] for entry in held.variables)
    image = MappedFile()
    with (
        contextlib.suppress(OSError),  # It is a folder.
        opened(b"/proc/%d/root" % beside.pid, os.O_PATH) as root,
        acting_as(job.user),
    ):
        image = identify(root, told.get(b"SINGULARITY_CONTAINER", b""))
        image.ClearField("path")
    if container.image.ByteSize() and image != container.image:
        raise RepriseError("the image has changed.", "Put the old one back at its path.")
    container.image.CopyFrom(image)

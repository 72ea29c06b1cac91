"""The files of a job in a pod: its container's own layer, and the volumes that end with the pod."""

import glob
import os
from collections.abc import Container
from dataclasses import replace

from reprise_agent.files.capture import STREAM
from reprise_agent.files.layer import Layer
from reprise_agent.files.places import Places, inside
from reprise_agent.files.view import View
from reprise_agent.image.reader import Reader
from reprise_agent.worker.task import Task
from reprise_core.linux.mounts import mounts
from reprise_proto.v1.process_pb2 import SavedFiles
from reprise_proto.v1.worker_pb2 import Run


def places(run: Run, view: View, since_ns: int, known: Container[bytes]) -> Places:
    told, layer = run.request.process, Layer.of(run.shim.pid)
    scratch = {view.do(os.path.realpath, folder) for folder in run.container.scratch}
    points = {bytes(mount.point) for mount in mounts(process=run.shim.pid)} - scratch
    # A lasting volume may be mounted inside one that ends.
    lasting = [glob.escape(point) for point in points if inside(point, scratch)]
    written, removed = layer.changes(since_ns, known) if layer else (set(), [])
    own, excluded = frozenset({*scratch, *told.carry}), (*told.exclude, *lasting, b"/proc")
    found = Places(own, frozenset(), excluded, frozenset(written))
    return replace(found, removed=tuple(p for p in removed if not found.is_excluded(p)))


def repeat_changes(task: Task, view: View, reader: Reader) -> None:
    """To the files that came with the image. The rollback sees to the rest."""
    if layer := Layer.of(task.shim.pid):
        saved = SavedFiles.FromString(reader.read_bytes(STREAM))
        layer.repeat(view, saved.removed, saved.files, reader.read)

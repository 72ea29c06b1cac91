"""Loaded into the campaign's agents and workers, where it changes nothing but their pace.

Before each step it names the step on a socket, if there is one, and waits for leave to go on. So
a fault strikes at an exact place, and the product needs no hook for it.
"""

import contextlib
import errno
import functools
import os
import re
import socket
import sys
import threading
from pathlib import Path

SOCKET = "/run/tripwire"
IMPATIENT = "/run/tripwire-impatient"
"""While this exists, a store that does not answer is given up on in seconds, not minutes."""
FLAW = "TRIPWIRE_FLAW"
"""Names one of `flaws`, in the tests that show that the checks can fail."""
GO_ON, FAIL = b".", b"!"
OTHER_CALL, FAILED_CALL = "store: another call", "store: a call failed"

_IMAGES = ("inventory", "pstree", "core", "pages", "files")
_KINDS = {
    "records": "a record",
    "packs": "a pack",
    "checkpoints": "a manifest",
    "undo": "a stretch",
}
_thread = threading.local()
_in_trial = threading.Event()
"""In a worker. The agent begins a trial dump by the clock, and its steps are not the case's."""


@functools.cache  # Python reads a virtual environment's .pth files twice.
def install():
    if "reprise_agent.worker" in sys.orig_argv or sys.orig_argv[-1] == "agent":
        if flaw := os.environ.get(FLAW):
            import flaws

            getattr(flaws, flaw)()
        _wire_store()
        _wire_operations()


def trip(step):
    if _in_trial.is_set():
        return
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as link:
        try:
            link.connect(SOCKET)
            link.send(step.encode())
            answer = link.recv(1)
        except (FileNotFoundError, ConnectionError):
            return
    if answer == FAIL:
        raise OSError(errno.EIO, os.strerror(errno.EIO))


def _wire(owner, name, before=None, after=None):
    """Each is a step's name, or makes one from the call's arguments."""
    real = getattr(owner, name)

    def report(step, arguments):
        if step := step(*arguments) if callable(step) else step:
            trip(step)

    @functools.wraps(real)
    def wired(*arguments, **options):
        report(before, arguments)
        result = real(*arguments, **options)
        report(after, arguments)
        return result

    setattr(owner, name, wired)


def _wire_store():
    from reprise_agent.store import directory, watched
    from reprise_agent.store.protocol import Missing
    from reprise_proto.errors import RepriseError

    explained, watch = directory.DirectoryStore._explained, watched.Watched._watch

    @contextlib.contextmanager
    def calling(store, action, key):
        kind = _KINDS.get([*key.split("/"), "", ""][2])
        routine = action == "list" or (action == "read" and kind in ("a record", "a stretch"))
        _thread.written = kind if action == "write" else None
        with explained(store, action, key):
            trip(f"store: {action} {kind}" if kind and not routine else OTHER_CALL)
            yield

    def watching(*arguments):
        try:
            return watch(*arguments)
        except RepriseError as error:
            if not isinstance(error, Missing):
                trip(FAILED_CALL)
            raise

    def syncing(fd):
        if written := getattr(_thread, "written", None):
            what = "the name of " if os.path.isdir(f"/proc/self/fd/{fd}") else ""
            return f"store: sync {what}{written}"
        return None

    directory.DirectoryStore._explained, watched.Watched._watch = calling, watching
    watched.Watched._stall_seconds = property(
        lambda _: 3 if os.path.exists(IMPATIENT) else watched.STALL_SECONDS, lambda *_: None
    )
    _wire(os, "fsync", syncing)


def _wire_operations():
    from reprise_agent.criu import stream
    from reprise_agent.criu.invocation import Invocation
    from reprise_agent.files import outputs, patches
    from reprise_agent.files.changes import Changes
    from reprise_agent.files.undo import undoing
    from reprise_agent.files.undo.table import Table
    from reprise_agent.files.view import View
    from reprise_agent.gpu.bindings import Bindings
    from reprise_agent.history.claim import Claim
    from reprise_agent.image.writer import Writer
    from reprise_agent.journal import Journal
    from reprise_agent.worker.task import Task
    from reprise_core.linux.processes import Process

    def image(_, name):
        kind = re.split(r"[-.]", name)[0]
        return kind in _IMAGES and f"pass the image {kind}"

    def draft(_, fd, *rest):
        path = os.readlink(f"/proc/self/fd/{fd}")
        if "/.reprise-undo-" in path:
            return "wrote to the undo folder"
        return "/.reprise-" in path and "wrote a file's draft"

    def cuda(when):
        return lambda _, call, pids, *rest: pids and f"CUDA: {when} {call}"

    def begin(_, request, *rest):
        if request.HasField("trial"):
            _in_trial.set()

    _wire(Task, "__init__", begin)
    _wire(Task, "phase", lambda _, name: f"begin {name}")
    _wire(Journal, "_write", lambda _, name, data: name in ("outcome", "run") and f"note {name}")
    _wire(stream, "receive_pipe", image)
    _wire(Invocation, "serve_until_held", after="CRIU holds the job")
    _wire(Invocation, "release", after="CRIU is released")
    _wire(Invocation, "hang_up", "hang up on CRIU")
    _wire(Writer, "close_pipes", "give the image up")
    _wire(Process, "kill_tree", lambda init: init.alive() and "end the job")
    _wire(patches, "apply", lambda _, patch: f"patch {Path(os.fsdecode(patch.path)).name}")
    _wire(View, "move", "move a file")
    _wire(undoing, "remove_log", "use a log up")
    _wire(Table, "begin", "begin a stretch", "the stretch has begun")
    _wire(Table, "set_gate", after=lambda _, closed: closed and "the gate is closed")
    _wire(Changes, "stamp", "stamp a file")
    _wire(View, "write", after=draft)
    _wire(Changes, "_write_new", after="saved a file")
    _wire(outputs, "refill", "put the output back")
    _wire(outputs, "cut_repeats", after="the output is back")
    _wire(Bindings, "call", cuda("before"), cuda("after"))
    _wire(Claim, "collect", "collect garbage", "garbage is collected")

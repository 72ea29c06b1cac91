"""What the caller meant for the job, which `native/launcher.c` kept from the shim's Python."""

import os
from collections.abc import Mapping
from pathlib import Path

_STASH = b"_REPRISE_JOB_"
_IGNORED = "_REPRISE_IGNORED_SIGNALS"
_DEVICE_VARIABLES = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")


def job_environment() -> dict[bytes, bytes]:
    """From /proc, since Python adds variables of its own to `os.environ`."""
    entries = (e.partition(b"=") for e in Path("/proc/self/environ").read_bytes().split(b"\0"))
    given = {name: value for name, equals, value in entries if name and equals}
    if given.pop(_IGNORED.encode(), None) is not None:
        for own in (b"LD_LIBRARY_PATH", b"MALLOC_ARENA_MAX"):  # The caller's are in the stash.
            given.pop(own, None)
    given |= {name: value for name, value in os.environb.items() if name.startswith(_STASH)}
    stashed = {n.removeprefix(_STASH): v for n, v in given.items() if n.startswith(_STASH)}
    return {name: value for name, value in given.items() if not name.startswith(_STASH)} | stashed


def export(variables: Mapping[str, str]) -> None:
    """Adds to the job's environment, and not to that of the shim's own commands."""
    for name, value in variables.items():
        os.environb[_STASH + os.fsencode(name)] = os.fsencode(value)


def job_variables() -> dict[str, str]:
    return {os.fsdecode(name): os.fsdecode(value) for name, value in job_environment().items()}


def ignored_signals() -> int:
    """Bit N is set if signal N was ignored, as under `nohup`."""
    return int(os.environ.get(_IGNORED, "0"))


def allocated_devices() -> dict[str, str]:
    return {name: os.environ[name] for name in _DEVICE_VARIABLES if name in os.environ}

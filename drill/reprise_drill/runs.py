"""The `reprise run` of a drill: its words, its variables, its messages and its removal."""

import contextlib
import json
import re
import shlex
import sys
import sysconfig
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from reprise_core.settings import Settings
from reprise_drill import job as built_in
from reprise_proto.errors import Cause, RepriseError
from reprise_proto.v1.agent_pb2 import JobName, RemoveRequest
from reprise_shim import job_env, job_requests
from reprise_shim.reporter import Reporter

BUILT_IN = (sys.executable, "-I", built_in.__file__)

_MESSAGE = re.compile(r'\{"reprise": .*\}$', re.M)
_RELEASE_SECONDS = 20


def wrapped(settings: Settings, job: JobName, command: Sequence[str], *more: str) -> list[str]:
    own = Path(sys.argv[0]).with_name("reprise")
    reprise = own if own.exists() else Path(sysconfig.get_path("scripts"), "reprise")
    flags = ["--json", "--no-fresh", "--every=never", f"--name={job.name}", f"--store={job.store}"]
    flags += [f"--config={settings.site}"] if settings.site else []
    flags += [f"--max-bandwidth={settings.max_bandwidth:f}"] if settings.max_bandwidth else []
    return [str(reprise.absolute()), "run", *flags, *more, "--", *command]


def environment() -> dict[bytes, bytes]:
    """Outside any allocation, or the eviction would requeue the job that runs the drill."""
    unwanted = (b"SLURM_JOB_ID", b"REPRISE_TIME_LIMIT")
    return {k: v for k, v in job_env.job_environment().items() if k not in unwanted}


def messages(output: str) -> list[dict[str, Any]]:
    """Among a job's own lines, which may cut into them."""
    found = []
    for line in _MESSAGE.findall(output):
        with contextlib.suppress(ValueError):
            found.append(json.loads(line))
    return found


def remove(settings: Settings, names: Sequence[str], say: Reporter) -> None:
    """An agent takes a moment to let go of a job that was killed."""
    left, store = list(names), settings.store_location
    deadline = time.monotonic() + _RELEASE_SECONDS
    while left:
        request = RemoveRequest(job=JobName(name=left[0], store=store))
        try:
            job_requests.ask(settings, lambda agent: agent.call(agent.stub.Remove, request))  # noqa: B023
        except RepriseError as error:
            if "is running" in error.what and time.monotonic() < deadline:
                time.sleep(0.2)
                continue
            if error.cause is not Cause.NOT_FOUND:
                cure = (shlex.join(["reprise", "rm", name, "--store", store]) for name in left)
                say("\n".join([f"cannot clean the store: {error.what}", "Run:", *cure]))
                return
        del left[0]

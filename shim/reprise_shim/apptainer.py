"""The stand-in for `apptainer exec` and `run` in a job: apptainer.py AGENT PROGRAM WORD...

The agent has the real one make the container, and this process becomes its command. Whatever cannot
go that way goes to the real one. The module's name stays, since a checkpoint's init holds it.
"""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NoReturn

from reprise_core.linux.native import NATIVE, NCCL_GATE
from reprise_core.linux.syscalls import memory_file
from reprise_proto.client import Client
from reprise_proto.errors import Cause, RepriseError
from reprise_proto.v1.agent_pb2 import OpenContainerRequest, OpenContainerResponse
from reprise_proto.v1.apptainer_pb2 import ContainerOrder
from reprise_shim import job_env
from reprise_shim.launch import DRIVER

_AGENT_SECONDS = 60
_GATE = "/.singularity.d/reprise-nccl.so"


@dataclass(frozen=True)
class Invocation:
    before: list[str]
    verb: str
    options: list[str]
    image: str
    command: list[str]

    @classmethod
    def parse(cls, words: Sequence[str], takes_value: Callable[[str], bool]) -> "Invocation | None":
        verb = _first_plain(words, 0, lambda word: word in ("-c", "--config"))
        image = _first_plain(words, verb + 1, takes_value)
        if image >= len(words) or words[verb] not in ("exec", "run") or words[image][:1] == "-":
            return None
        options, command = list(words[verb + 1 : image]), list(words[image + 1 :])
        if {"-h", "--help"} & {*options} or "instance://" in words[image]:
            return None
        return cls(list(words[:verb]), words[verb], options, words[image], command)


def _first_plain(words: Sequence[str], at: int, takes_value: Callable[[str], bool]) -> int:
    while at + 1 < len(words) and (word := words[at]).startswith("-"):
        at += 2 if "=" not in word and takes_value(word) else 1
    return at


def main(agent: Path, name: str, words: Sequence[str]) -> NoReturn:
    given = job_env.job_variables()
    program = os.path.abspath(shutil.which(name, path=given.get("PATH")) or name)
    # By way of the static program, which the undo log's library does not send back here.
    real = ["reprise-enter", "--", program]

    @cache
    def takes_value(option: str) -> bool:
        """Each version has other options, and its help leaves some out."""
        asked = [*real, "exec", option]
        said = subprocess.run(asked, executable=NATIVE, env=given, capture_output=True, input=b"")
        return b"flag needs an argument" in said.stderr + said.stdout

    if asked := Invocation.parse(words, takes_value):
        try:
            _enter(_opened(agent, program, asked, given), asked)
        except RepriseError as error:
            what = f"the job cannot be checkpointed while its container of {asked.image} runs"
            print(f"reprise: {what}: {error}".replace("\n", "\n  "), file=sys.stderr, flush=True)
    _become([*real, *words], given)


def _opened(
    agent: Path, program: str, asked: Invocation, given: Mapping[str, str]
) -> OpenContainerResponse:
    gate = [f"--bind={NCCL_GATE}:{_GATE}:ro"] if DRIVER.exists() else []
    command = [program, *asked.before, "exec", *gate, *_with_env_files(asked.options), asked.image]
    order = ContainerOrder(command=map(os.fsencode, command), folder=os.getcwdb())
    order.variables.extend(os.fsencode(f"{name}={value}") for name, value in given.items())
    deadline = time.monotonic() + _AGENT_SECONDS
    while True:  # A checkpoint or the agent's restart may cut the call off.
        began = time.monotonic()
        try:
            with Client(agent) as client:
                return client.call(client.stub.OpenContainer, OpenContainerRequest(order=order))
        except RepriseError as error:
            if time.monotonic() - began > 1:  # It was being served.
                deadline = time.monotonic() + _AGENT_SECONDS
            if error.cause is not Cause.UNAVAILABLE or time.monotonic() > deadline:
                raise
        time.sleep(0.1)


def _with_env_files(options: Sequence[str]) -> Iterator[str]:
    """Each is one word, which a restore leaves out. One from `<(...)` can then be read again."""
    words = iter(options)
    for given in words:
        word = f"{given}={next(words, '')}" if given == "--env-file" else given
        is_file = word.startswith("--env-file=")
        yield re.sub(r"/dev/fd/(\d+)", _in_memory, word) if is_file else word


def _in_memory(path: re.Match[str]) -> str:
    with contextlib.suppress(OSError), open(memory_file("env"), "wb") as copy:
        copy.write(Path(path[0]).read_bytes())
        os.dup2(copy.fileno(), int(path[1]))
    return f"/proc/{os.getpid()}/fd/{path[1]}"


def _enter(opened: OpenContainerResponse, asked: Invocation) -> None:
    """Returns if the real one would fail, and has its own words for that."""
    root, folder = os.fsdecode(opened.root), os.fsdecode(opened.folder)
    variables = dict(os.fsdecode(entry).partition("=")[::2] for entry in opened.variables)
    command = asked.command
    if asked.verb == "run":
        app = variables.get("SINGULARITY_APPNAME") or variables.get("APPTAINER_APPNAME")
        script = f"/scif/apps/{app}/scif/runscript" if app else "/.singularity.d/runscript"
        command = [script, *command]
        variables |= dict.fromkeys(
            variables.keys() & {"APPTAINER_COMMAND", "SINGULARITY_COMMAND"}, "run"
        )
    if not (root and command and (path := _found(root, folder, command[0], variables))):
        return
    if os.path.exists(root + _GATE):
        variables["LD_PRELOAD"] = f"{variables.get('LD_PRELOAD', '')}:{_GATE}".lstrip(":")
        for name in variables.keys() & {"APPTAINER_BIND", "SINGULARITY_BIND"}:
            variables[name] = ",".join(b for b in variables[name].split(",") if b != _GATE)
    os.write(2, opened.said)
    _become(["reprise-enter", "-R", root, "-D", folder, "--", path, *command[1:]], variables)


def _found(root: str, folder: str, name: str, variables: Mapping[str, str]) -> str | None:
    """A link's target may mean something only in there."""
    folders: Iterable[str] = [""] if "/" in name else variables.get("PATH", "").split(":")
    for path in (os.path.join(each, name) for each in folders):
        inner = root + os.path.join(folder, path)
        if os.path.islink(inner) or (os.path.isfile(inner) and os.access(inner, os.X_OK)):
            return path
    return None


def _become(arguments: Sequence[str], variables: Mapping[str, str]) -> NoReturn:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them.
        ignored = job_env.ignored_signals() >> number & 1
        signal.signal(number, signal.SIG_IGN if ignored else signal.SIG_DFL)
    os.execve(NATIVE, list(arguments), variables)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], sys.argv[3:])

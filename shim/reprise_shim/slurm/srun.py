"""The stand-in for `srun` in a script under `reprise sbatch`.

Slurm's own starts its tasks from slurmstepd, outside the tree that is checkpointed. This one starts
them as its children. It is checkpointed with them, so it maps no library but Python's own, and
PMIx's where a step is offered that. For each other node it has one child, which runs this program
there with that node's share of the tasks.
"""

import contextlib
import functools
import itertools
import json
import os
import resource
import shutil
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from reprise_proto.errors import RepriseError, shell_status
from reprise_shim import job_env
from reprise_shim.slurm import allocation, courier, hostlist, slots
from reprise_shim.slurm.layout import Node, job_nodes
from reprise_shim.slurm.mpi import choice, evidence
from reprise_shim.slurm.mpi.plan import Plan
from reprise_shim.slurm.programs import slurms_own
from reprise_shim.slurm.slots import Share
from reprise_shim.slurm.step import Step, whole
from reprise_shim.slurm.task_streams import TaskStreams

if TYPE_CHECKING:
    from reprise_shim.slurm.mpi.world import World

_SHARE = "_REPRISE_SHARE"
_INVITATION = "_REPRISE_MPI_WORLD"
_STEPS_PER_RUN = 100_000
_LIMITS = (resource.RLIMIT_CORE, resource.RLIMIT_NOFILE, resource.RLIMIT_STACK)


def main(words: Sequence[str]) -> int:
    variables = job_env.job_variables()
    if not allocation.is_within(variables):
        _become_slurms(words, variables)
    step = Step.parse(words)
    if step.is_for_slurm(variables):
        _become_slurms(words, variables)
    if not step.command:
        raise RepriseError("there is no command to run.")
    if _SHARE in variables:
        share, invitation = _arrived(variables.pop(_SHARE)), variables.pop(_INVITATION, "")
        variables = allocation.followed(variables)
        world = _world_class().joined(invitation, variables) if invitation else None
        return _run(step, variables, share, {}, world, remote=True)
    shares = slots.take(step, variables)
    alone = len(job_nodes(variables)) == 1
    names = [share.node.name for share in shares]
    own = names[0] if alone else variables["SLURMD_NODENAME"]
    here = names.index(own) if own in names else None
    variables = allocation.followed(variables)
    variables |= _step_variables(step, shares, alone, variables)
    for place, share in enumerate(shares):
        share.variables.update(_node_variables(place, share, alone))
    plan = _plan(step, shares, variables)
    world = _world_class().hosted(plan, here, variables, _complain) if plan else None
    elsewhere = {place: share for place, share in enumerate(shares) if place != here}
    return _run(step, variables, None if here is None else shares[here], elsewhere, world)


def _plan(step: Step, shares: Sequence[Share], variables: Mapping[str, str]) -> Plan | None:
    """None if the tasks are offered no MPI."""
    visible = evidence.shows_mpi(_program(step, variables), step.options.get("chdir", "."))
    offer = choice.offer(step, variables, int(variables["SLURM_NTASKS"]), visible=visible)
    name = f"reprise.{variables['SLURM_JOB_ID']}.{variables['SLURM_STEP_ID']}.{os.urandom(4).hex()}"
    nodes = [share.node.name for share in shares]
    return Plan(name, offer, nodes, [share.ranks for share in shares]) if offer else None


def _program(step: Step, variables: Mapping[str, str]) -> list[str]:
    return evidence.program_of(step.command, variables, step.options.get("chdir", "."))


def _world_class() -> "type[World]":
    """Other steps are spared its libraries."""
    from reprise_shim.slurm.mpi.world import World

    return World


def _run(
    step: Step,
    variables: Mapping[str, str],
    here: Share | None,
    elsewhere: Mapping[int, Share],
    world: "World | None",
    *,
    remote: bool = False,
) -> int:
    """`elsewhere` is by each node's place in the step."""
    with contextlib.ExitStack() as stack:
        streams = TaskStreams(step, stack, remote=remote)
        # First, since labels and MPI need threads, which do not go with a fork.
        places = {
            _send(share, place, variables, streams, world): place
            for place, share in elsewhere.items()
        }
        if world:
            world.open((_program(step, variables) or step.command)[0], stack)
        tasks = _start_share(step, here, variables, streams, world) if here else []
        if world:
            world.all_started(places)
        worst = _supervise(step, {*places, *(task.pid for task in tasks)}, world)
    return (world.status if world else 0) or worst


def _start_share(
    step: Step,
    share: Share,
    variables: Mapping[str, str],
    streams: TaskStreams,
    world: "World | None",
) -> "list[subprocess.Popen[bytes]]":
    tasks = []
    for place, rank in enumerate(share.ranks):
        own = {**variables, **_task_variables(step, share, place, variables)}
        start = functools.partial(_start, step, own, streams)
        tasks.append(world.start(rank, start) if world else start({}, []))
    return tasks


def _send(
    share: Share,
    place: int,
    variables: Mapping[str, str],
    streams: TaskStreams,
    world: "World | None",
) -> int:
    """Returns the pid of a child that stands for the share's tasks."""
    outputs = [streams.common(fd, variables) for fd in (1, 2)]
    if pid := os.fork():
        return pid
    status = 1
    try:
        for fd, output in enumerate(outputs, start=1):
            os.dup2(output, fd)
        told = [asdict(share), os.umask(0), [resource.getrlimit(each)[0] for each in _LIMITS]]
        argv = [f"{variables[allocation.FOLDER]}/bin/srun", *sys.argv[1:]]
        sent = {**variables, _SHARE: json.dumps(told)}
        if world:
            sent[_INVITATION] = world.invitation(place)
        status = courier.run_on(share.node.name, argv, sent, streams.reader in share.ranks)
    except (RepriseError, OSError) as error:
        _complain(error)
    finally:
        os._exit(status)


def _arrived(told: str) -> Share:
    """Takes on what Slurm's own would have passed on from the script."""
    share, mask, limits = json.loads(told)
    os.umask(mask)
    for each, soft in zip(_LIMITS, limits, strict=True):
        with contextlib.suppress(ValueError):  # This node allows less.
            resource.setrlimit(each, (soft, resource.getrlimit(each)[1]))
    return Share(**share | {"node": Node(**share["node"])})


def _become_slurms(words: Sequence[str], variables: Mapping[str, str]) -> NoReturn:
    os.execve(slurms_own("srun", variables), ["srun", *words], variables)


def _step_variables(
    step: Step, shares: Sequence[Share], alone: bool, variables: Mapping[str, str]
) -> dict[str, str]:
    counts, here = [len(share.ranks) for share in shares], variables.get("SLURMD_NODENAME", "")
    address = "127.0.0.1" if alone else socket.gethostbyname(here)
    added = {
        **dict.fromkeys(("SLURM_STEP_ID", "SLURM_STEPID"), _step_number(variables)),
        **dict.fromkeys(("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_STEP_NUM_TASKS"), sum(counts)),
        **dict.fromkeys(("SLURM_NNODES", "SLURM_STEP_NUM_NODES"), len(shares)),
        **dict.fromkeys(("SLURM_LAUNCH_NODE_IPADDR", "SLURM_SRUN_COMM_HOST"), address),
        "SLURM_TASKS_PER_NODE": hostlist.spelled(counts),
        "SLURM_STEP_TASKS_PER_NODE": hostlist.spelled(counts),
        "SLURM_STEP_NODELIST": here if alone else ",".join(share.node.name for share in shares),
    }
    if "cpus-per-task" in step.options:
        added["SLURM_CPUS_PER_TASK"] = step.options["cpus-per-task"]
    return {name: str(value) for name, value in added.items()}


def _step_number(variables: Mapping[str, str]) -> int:
    """Not from 0 after a restore, since steps of the run before may still be there."""
    folder = Path(variables[allocation.FOLDER], "steps")
    first = whole(variables.get("SLURM_RESTART_COUNT", "")) * _STEPS_PER_RUN
    for number in itertools.count(first + len(os.listdir(folder))):
        with contextlib.suppress(FileExistsError):
            (folder / str(number)).mkdir()
            break
    return number


def _node_variables(place: int, share: Share, alone: bool) -> dict[str, str]:
    added = {"SLURM_NODEID": str(place), "SLURM_GTIDS": ",".join(map(str, share.ranks))}
    own = {"SLURMD_NODENAME": share.node.name, "SLURM_CPUS_ON_NODE": str(share.node.cpus)}
    return added if alone else added | own


def _task_variables(
    step: Step, share: Share, place: int, variables: Mapping[str, str]
) -> dict[str, str]:
    added = share.variables | {"SLURM_PROCID": str(share.ranks[place]), "SLURM_LOCALID": str(place)}
    if (gpus := share.gpus) is None:
        return added
    if "gpus-per-task" in step.options:
        each = len(gpus) // len(share.ranks)
        gpus = gpus[place * each : (place + 1) * each]
    for name in allocation.GPU_LISTS:
        if devices := allocation.devices(variables.get(name, "")):
            added[name] = ",".join(devices[gpu] for gpu in gpus if gpu < len(devices))
    return added


def _exported(step: Step, variables: Mapping[str, str]) -> dict[str, str]:
    entries = [entry.partition("=") for entry in step.options.get("export", "ALL").split(",")]
    names = {name for name, _, _ in entries}
    kept = {
        name: value
        for name, value in variables.items()
        if "ALL" in names
        or name in (*names, *allocation.GPU_LISTS)
        or name.startswith(("SLURM", "_REPRISE"))
    }
    return kept | {name: value for name, equals, value in entries if equals}


def _start(
    step: Step,
    variables: Mapping[str, str],
    streams: TaskStreams,
    for_mpi: Mapping[str, str],
    descriptors: Sequence[int],
) -> "subprocess.Popen[bytes]":
    program = step.command[0]
    try:
        return subprocess.Popen(
            step.command,
            executable=shutil.which(program, path=f"{variables.get('PATH', '')}:.") or program,
            cwd=step.options.get("chdir"),
            env={**_exported(step, variables), **for_mpi},
            pass_fds=descriptors,
            stdin=streams.input(variables),
            stdout=streams.output(1, variables),
            stderr=streams.output(2, variables),
        )
    except OSError as error:
        raise RepriseError(f"cannot run {program}: {error.strerror}.") from None


def _supervise(step: Step, running: set[int], world: "World | None") -> int:
    """Returns the highest status."""

    def send(number: int) -> None:
        if world:
            world.signalled()
        for pid in running:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    for forwarded in courier.FORWARDED:
        signal.signal(forwarded, lambda number, _: send(number))
    signal.signal(signal.SIGALRM, lambda *_: send(signal.SIGTERM))
    signal.alarm(step.seconds() or 0)
    worst = 0
    while running:
        pid, status = os.wait()
        running.discard(pid)
        code = os.waitstatus_to_exitcode(status)
        worst = max(worst, shell_status(code))
        if world:
            world.exited(pid, shell_status(code))
        if code and step.options.get("kill-on-bad-exit", "0") != "0":
            send(signal.SIGTERM)
    return worst


def _complain(what: object) -> None:
    with contextlib.suppress(OSError):  # Nobody reads it.
        print("srun (reprise): " + str(what).replace("\n", "\n  "), file=sys.stderr, flush=True)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        sys.exit(main(sys.argv[1:]))
    except RepriseError as problem:
        _complain(problem)
        sys.exit(1)

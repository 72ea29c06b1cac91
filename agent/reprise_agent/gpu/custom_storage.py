"""Drivers that move GPU memory straight to and from the image, with no copy in the job's RAM.

Each process has a thread and an exporter of its own. The driver offers no way to call an operation
off, so a process whose memory has begun to leave is `exported` until all of it is back.
"""

import contextlib
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path

from reprise_agent.gpu import room
from reprise_agent.gpu.children import Deadline
from reprise_agent.gpu.driver import Call, Code, Driver, DriverReply
from reprise_agent.gpu.streams import Sink, Source
from reprise_agent.gpu.transfers import Transfer, TransferFailed
from reprise_core.linux import processes
from reprise_proto.errors import RepriseError
from reprise_proto.v1.gpu_pb2 import GpuState

OLDEST_DRIVER = 615

_LOOK_SECONDS = 0.25

Start = Callable[[Mapping[str, object]], Transfer]
Work = Mapping[int, Callable[[], None]]
Blocks = Callable[[str], Iterator[memoryview]]
"""Of a process's memory on the GPU with that UUID."""


class _Diverting(ABC):
    """A driver that does some processes' calls itself, and passes the others on."""

    def __init__(self, driver: Driver) -> None:
        self.queries_at_once = driver.queries_at_once
        self._driver = driver

    def call(
        self,
        call: Call,
        pids: Iterable[int],
        deadline: Deadline,
        *,
        lock_ms: int = 0,
        moves: Mapping[str, str] | None = None,
    ) -> dict[int, DriverReply]:
        pids = [*pids]
        replies = _at_once(self._own(call, pids, moves or {}), deadline)
        others = [pid for pid in pids if pid not in replies]
        return replies | self._driver.call(call, others, deadline, lock_ms=lock_ms, moves=moves)

    @abstractmethod
    def _own(self, call: Call, pids: list[int], moves: Mapping[str, str]) -> Work: ...


class Exporting(_Diverting):
    """For a checkpoint. `usage` has each process's bytes by UUID, and `mark` journals exports."""

    def __init__(
        self,
        driver: Driver,
        start: Start,
        sink: Sink,
        state: GpuState,
        spool: Path,
        usage: Callable[[list[int]], Mapping[int, Mapping[str, int]]],
        mark: Callable[[int, bool], None],
        stack: contextlib.ExitStack,
    ) -> None:
        super().__init__(driver)
        self._start, self._sink, self._state = start, sink, state
        self._spool, self._usage, self._mark, self._stack = spool, usage, mark, stack
        self._copies: dict[int, tuple[dict[str, int], Blocks]] = {}

    def _own(self, call: Call, pids: list[int], moves: Mapping[str, str]) -> Work:
        if call == "checkpoint":
            return {
                pid: self._prepared(pid, used) for pid, used in self._usage(pids).items() if used
            }
        copied = [pid for pid in pids if call == "restore" and pid in self._copies]
        return {pid: partial(self._give_back, pid) for pid in copied}

    def _prepared(self, pid: int, used: Mapping[str, int]) -> Callable[[], None]:
        from reprise_agent.gpu.local_copy import LocalCopy

        copy = LocalCopy(self._spool, room.with_margin(sum(used.values())))
        self._stack.callback(copy.close)

        def export() -> None:
            failures, inner = [], processes.inner_pid(pid)
            with self._start({"call": "checkpoint", "pid": pid, "gpus": [*used]}) as transfer:
                transfer.await_ready()
                self._mark(pid, True)
                try:
                    sizes = transfer.begin()
                except TransferFailed as failure:
                    self._mark(pid, failure.reply.code < 0)  # A refusal has taken nothing.
                    raise
                for gpu, size in sizes.items():
                    blocks = copy.keeping(gpu, transfer.receive(size))
                    try:
                        self._sink.add_pieces(_stream(inner, gpu), size, blocks)
                    except RepriseError as error:
                        failures.append(error)
                    deque(blocks, maxlen=0)  # The copy must be whole, even if the store has failed.
                    self._state.exported.add(pid=inner, uuid=gpu, size=size)
                self._copies[pid] = sizes, copy.read
                transfer.complete(received=True)
            if failures:
                raise failures[0]

        return export

    def _give_back(self, pid: int) -> None:
        _import(self._start, pid, *self._copies[pid], {})
        del self._copies[pid]
        self._mark(pid, False)


class Importing(_Diverting):
    """For a restore. `pids` maps the job's own to the agent's."""

    def __init__(
        self,
        driver: Driver,
        start: Start,
        source: Source,
        state: GpuState,
        pids: Mapping[int, int],
    ) -> None:
        super().__init__(driver)
        self._start, self._source = start, source
        self._exported: dict[int, list[GpuState.Exported]] = {}
        for each in (each for each in state.exported if each.pid in pids):
            self._exported.setdefault(pids[each.pid], []).append(each)

    def _own(self, call: Call, pids: list[int], moves: Mapping[str, str]) -> Work:
        exported = [pid for pid in pids if call == "restore" and pid in self._exported]
        return {pid: partial(self._restore, pid, moves) for pid in exported}

    def _restore(self, pid: int, moves: Mapping[str, str]) -> None:
        saved = {moves.get(each.uuid, each.uuid): each for each in self._exported[pid]}

        def blocks(gpu: str) -> Iterator[memoryview]:
            return self._source.read(_stream(saved[gpu].pid, saved[gpu].uuid))

        _import(self._start, pid, {gpu: each.size for gpu, each in saved.items()}, blocks, moves)


def _stream(inner_pid: int, gpu: str) -> str:
    return f"reprise-gpu-{inner_pid}-{gpu}"


def _import(
    start: Start,
    pid: int,
    sizes: Mapping[str, int],
    blocks: Blocks,
    moves: Mapping[str, str],
) -> None:
    with start({"call": "restore", "pid": pid, "gpus": [*sizes], "pairs": [*moves.items()]}) as it:
        it.await_ready()
        if (wanted := it.begin()) != sizes:
            raise TransferFailed(Code.NOT_CALLED, f"it asks for {wanted} bytes, and had {sizes}")
        for gpu in wanted:
            it.send(blocks(gpu))
        it.complete(received=False)


def _at_once(work: Work, deadline: Deadline) -> dict[int, DriverReply]:
    """They have time-outs of their own, so the deadline is only kept looking."""
    if not work:
        return {}
    with ThreadPoolExecutor(len(work)) as pool:
        futures = {pid: pool.submit(each) for pid, each in work.items()}
        while wait(futures.values(), _LOOK_SECONDS).not_done:
            deadline.left()
    deadline.renew()
    replies = dict.fromkeys(work, DriverReply(Code.SUCCESS))
    for pid, future in futures.items():
        try:
            future.result()
        except TransferFailed as failure:
            replies[pid] = failure.reply
    return replies

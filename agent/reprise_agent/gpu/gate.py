"""The gate on one process's NCCL calls: the agent's side of `native/nccl/table.h`.

The table is the job's own memory, so nothing in it is trusted, and the agent can write nothing
through it that the job could not.
"""

import contextlib
import ctypes
import enum
import os
import struct
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

from reprise_agent.gpu.allocation import usage
from reprise_agent.gpu.errors import WRECK_CURE, Wrecked
from reprise_agent.gpu.holders import Holder, find_holders
from reprise_agent.gpu.inventory import Device
from reprise_agent.linux.clocks import read_clocks
from reprise_core.linux.processes import GONE, is_dying
from reprise_proto.errors import Cause, RepriseError
from reprise_proto.problems import printable
from reprise_proto.v1.gpu_pb2 import NcclReading

Member = NcclReading.Member

_TABLE_BYTES = 64 << 20
_COMMUNICATOR = struct.Struct("=Q5I4x")
_COUNT_BYTES = 8
_SHORTEST_EXCUSE_NS = 10**9


class Mode(enum.IntEnum):
    UNPREPARED = 0
    ONE_RANK = 1
    SOCKETS = 2
    SUSPENDS = 3


class State(enum.IntEnum):
    OPEN = 0
    CLOSING = 1
    SEALED = 2


class _Table(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_uint32) for name in ("pid", "mode", "busy", "used")),
        *((name, ctypes.c_uint32) for name in ("suspended", "resumed", "failure", "broken")),
        *((name, ctypes.c_uint32) for name in ("state", "ordered")),
        *((name, ctypes.c_uint64) for name in ("closed_ns", "excused_until_ns")),
        ("refused", ctypes.c_char * 72),
    )


class Gate:
    """Once its process has ended, it reads as open and empty."""

    def __init__(self, holder: Holder, devices: Sequence[Device]) -> None:
        self.holder = holder
        self._gpus = [*usage(devices, [holder])]
        self._targets: list[int] = []
        """The place of those of each member in the last reading."""

    @property
    def table(self) -> _Table:
        size = ctypes.sizeof(_Table)
        return _Table.from_buffer_copy(self._read(0, size).ljust(size, b"\0"))

    @property
    def refused(self) -> str:
        return printable(self.table.refused.decode(errors="replace"))

    def read(self) -> NcclReading.Process:
        table, at, start = self.table, 0, ctypes.sizeof(_Table)
        found = NcclReading.Process(
            label=f"{self.holder} on {os.uname().nodename}", mode=table.mode, gpus=self._gpus
        )
        data = self._read(start, min(table.used, _TABLE_BYTES - start))
        found.busy = bool(table.busy or self.table.busy)
        self._targets = []
        while at + _COMMUNICATOR.size <= len(data):
            name, room, rank, size, pending, ended = _COMMUNICATOR.unpack_from(data, at)
            counts, length = at + _COMMUNICATOR.size, (1 + 2 * room) * _COUNT_BYTES
            at = counts + 2 * length
            found.busy |= bool(pending and not ended)
            if rank < size <= room and at <= len(data):
                member = found.members.add(communicator=name, rank=rank, size=size, ended=ended > 0)
                member.counts.extend(struct.unpack_from(f"={1 + 2 * size}Q", data, counts))
                self._targets.append(start + counts + length)
        return found

    def set_targets(self, members: Iterable[Member], of: Callable[[Member], Sequence[int]]) -> None:
        """`members` are those of the last reading."""
        for at, member in zip(self._targets, members, strict=True):
            if not member.ended and (targets := of(member)) != [*member.counts]:
                self._write(at, struct.pack(f"={len(targets)}Q", *targets))

    def set_state(self, state: State) -> None:
        table = self.table
        if table.state == State.OPEN != state:
            self._set("closed_ns", self._now_ns())
        if table.state != State.OPEN == state:  # See native/nccl/pytorch.c.
            now = self._now_ns()
            excuse = now + max(now - table.closed_ns, _SHORTEST_EXCUSE_NS)
            self._set("excused_until_ns", max(excuse, table.excused_until_ns))
        self._set("state", state)

    def order_suspension(self) -> None:
        self._set("ordered", self.table.ordered % 0xFFFF_FFFF + 1)

    def _now_ns(self) -> int:
        with contextlib.suppress(*GONE):
            return read_clocks(self.holder.pid)["monotonic"]
        return 0

    def _set(self, name: str, value: int) -> None:
        field = getattr(_Table, name)
        self._write(field.offset, value.to_bytes(field.size, "little"))

    def _read(self, at: int, size: int) -> bytes:
        with self._memory() as memory:
            return os.pread(memory, size, self.holder.gate + at)
        return b""

    def _write(self, at: int, data: bytes) -> None:
        with self._memory() as memory:
            os.pwrite(memory, data, self.holder.gate + at)

    @contextlib.contextmanager
    def _memory(self) -> Iterator[int]:
        """Errors mean that the process has ended, or has started another program."""
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            memory = -1
            with contextlib.suppress(OSError):
                stack.callback(
                    os.close, opened := os.open(f"/proc/{self.holder.pid}/mem", os.O_RDWR)
                )
                memory = opened if self.holder.alive else -1
            yield memory


def find_gates(holders: Iterable[Holder], devices: Sequence[Device] = ()) -> list[Gate]:
    """Their readings say which of the `devices` each uses."""
    gates = (Gate(holder, devices) for holder in holders if holder.gate)
    return [gate for gate in gates if gate.table.pid == gate.holder.inner_pid]


def suspend_communicators(gates: Iterable[Gate], seconds: float) -> None:
    """At a cut. They are resumed when their gates open."""
    gates = [gate for gate in gates if gate.table.mode == Mode.SUSPENDS]
    for gate in gates:
        gate.order_suspension()
    late = _await(gates, lambda table: table.suspended == table.ordered, seconds)
    for gate in late or (gate for gate in gates if gate.table.failure):
        why = "it did not answer" if late else f"error {gate.table.failure}"
        raise RepriseError(
            f"NCCL could not suspend the communicators of {gate.holder}: {why}.",
            "With NCCL_P2P_DISABLE=1 in the job's environment it need not.",
            Cause.DEADLINE_EXCEEDED if late else Cause.FAILED_PRECONDITION,
        )


def open_gates(pids: Iterable[int], seconds: float) -> None:
    """Leaves NCCL at work in each of the processes, or raises Wrecked."""
    gates = find_gates(find_holders(pids))
    for gate in gates:
        gate.set_state(State.OPEN)

    def is_over(table: _Table) -> bool:
        return bool(table.ordered == table.resumed or table.broken)

    _await(gates, is_over, seconds)
    for gate in gates:
        if (table := gate.table).resumed != table.ordered and not is_dying(gate.holder.pid):
            raise Wrecked(f"NCCL could not resume the communicators of {gate.holder}.", WRECK_CURE)


def _await(gates: Sequence[Gate], is_done: Callable[[_Table], bool], seconds: float) -> list[Gate]:
    """Returns those that are not done in time."""
    deadline = time.monotonic() + seconds
    while (late := [g for g in gates if not is_done(g.table)]) and time.monotonic() < deadline:
        time.sleep(0.005)
    return late

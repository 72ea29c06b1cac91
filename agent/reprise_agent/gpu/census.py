"""Telling a job's CUDA processes from those that merely hold a device.

A mistake one way costs a checkpoint. The other way it would save a process without its GPU state,
so the driver's "not a CUDA process" is believed only where nothing contradicts it.
"""

import time
from collections.abc import Callable, Sequence

from reprise_agent.gpu.children import Deadline
from reprise_agent.gpu.driver import Code, Driver, Patience
from reprise_agent.gpu.holders import Holder, find_holders
from reprise_agent.gpu.inventory import Inventory
from reprise_proto.errors import Cause, RepriseError

_NOT_CUDA = (Code.NOT_INITIALIZED, Code.INVALID_VALUE)
_PAUSE = 0.1


class Census:
    def __init__(self, driver: Driver, list_pids: Callable[[], list[int]], patience: Patience):
        self._driver = driver
        self._list_pids = list_pids
        self._patience = patience
        self._denied: dict[int, tuple[object, float]] = {}
        """What each process held when the driver first disowned it, and when that was."""
        self.cuda: dict[int, Holder] = {}
        self.restore_threads: dict[int, int] = {}
        self.holders: list[Holder] = []
        """As of the last count."""

    def newcomers(self) -> list[Holder]:
        """The CUDA processes not returned before. It waits for any that is still in cuInit."""
        deadline = time.monotonic() + self._patience.lock
        while True:
            self.holders = find_holders(self._list_pids())
            doubtful = [holder for holder in self._others() if self._in_doubt(holder)]
            if found := self._ask(doubtful):
                self.cuda |= {holder.pid: holder for holder in found}
                return found
            if not (starting := [holder for holder in doubtful if not self._is_fork(holder)]):
                return []
            if time.monotonic() > deadline:
                raise RepriseError(
                    f"{starting[0]} is still starting to use the GPU.",
                    "Checkpoint it again in a moment.",
                    Cause.UNAVAILABLE,
                )
            time.sleep(_PAUSE)

    def check_others(self, inventory: Inventory) -> None:
        """Refuses if a process that the driver disowned has a CUDA context all the same."""
        for holder in self._others():
            listed = any(holder.pid in device.users for device in inventory.devices)
            if listed or (holder.unified_bytes and not self._is_fork(holder)):
                raise RepriseError(
                    f"{holder} uses a GPU, but the driver offers no way to checkpoint it.",
                    "Check that it uses this node's libcuda.so.1, not a container's own copy, and "
                    "that no profiler or debugger is attached to it.",
                )

    def _others(self) -> list[Holder]:
        return [each for each in self.holders if each.loaded_cuda and each.pid not in self.cuda]

    def _is_fork(self, holder: Holder) -> bool:
        return any(holder.stack == process.stack for process in self.cuda.values())

    def _in_doubt(self, holder: Holder) -> bool:
        held, since = self._denied.get(holder.pid, (None, 0))
        if held != _holdings(holder):
            return True
        return not self._is_fork(holder) and time.monotonic() < since + self._patience.start

    def _has_started(self, holder: Holder) -> bool:
        """The restore thread is there from the start of cuInit, and stays if that fails. A lock
        then kills the process. One that has succeeded leaves devices mapped.
        """
        return bool(holder.mapped_bytes)

    def _ask(self, holders: Sequence[Holder]) -> list[Holder]:
        # With some drivers the state query succeeds without CUDA state; this one does not.
        found = []
        for first in range(0, len(holders), self._driver.queries_at_once):
            batch = holders[first : first + self._driver.queries_at_once]
            pids = [holder.pid for holder in batch]
            replies = self._driver.call("thread", pids, Deadline(self._patience.query))
            for holder in batch:
                reply = replies[holder.pid]
                if reply.ok and self._has_started(holder):
                    found.append(holder)
                    self.restore_threads[holder.pid] = reply.value
                elif reply.ok or reply.code in _NOT_CUDA or not holder.alive:
                    if self._denied.get(holder.pid, (None, 0))[0] != _holdings(holder):
                        self._denied[holder.pid] = (_holdings(holder), time.monotonic())
                else:
                    raise RepriseError(
                        f"cannot tell whether {holder} uses CUDA: {reply}.",
                        "Check that nvidia-smi works. NCCL can make the driver hang.",
                        Cause.UNAVAILABLE,
                    )
        return found


def _holdings(holder: Holder) -> object:
    return holder.started, holder.descriptors, holder.mapped_bytes

"""Putting restored CUDA processes on the GPUs of their new allocation."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from reprise_agent.gpu.addresses import Ranges, guarded
from reprise_agent.gpu.children import Deadline
from reprise_agent.gpu.copying import Freeze, copying, on_gpu, states
from reprise_agent.gpu.custom_storage import Importing, Start
from reprise_agent.gpu.driver import CudaState, Driver, DriverReply, Patience
from reprise_agent.gpu.errors import RetryRestore, Wrecked
from reprise_agent.gpu.gate import open_gates
from reprise_agent.gpu.streams import Source
from reprise_agent.gpu.suspension import Phase
from reprise_agent.linux.freezer import frozen
from reprise_core.linux.processes import is_dying
from reprise_proto.errors import RepriseError
from reprise_proto.v1.gpu_pb2 import GpuState

_CURE = "The checkpoint is unharmed. Check with nvidia-smi that the job's GPUs are free."


@dataclass
class Restoration:
    state: GpuState
    criu_arguments: list[str]
    patience: Patience
    driver: Driver | None = None
    """None if the job had no CUDA process."""
    moves: Mapping[str, str] = field(default_factory=dict)
    notices: Sequence[str] = ()
    """For the user, once the job runs."""
    start: Start | None = None
    """Of transfers, if any process's memory was exported."""
    _restored: Sequence[int] = ()

    def resume(
        self,
        pids: Mapping[int, int],
        phase: Phase,
        freeze: Freeze = frozen,
        source: Source | None = None,
    ) -> None:
        """Restores all, then unlocks all. `pids` maps the job's own pids to the agent's."""
        if (driver := self.driver) is None:
            return
        if source and self.start:
            driver = Importing(driver, self.start, source, self.state, pids)
        # A checkpointed process can still exit, and may have done so before CRIU froze it.
        targets = self._restored = [pids[pid] for pid in self.state.cuda_pids if pid in pids]
        seconds = self.patience.to_copy(sum(gpu.used_bytes for gpu in self.state.gpus))
        with phase("gpu-restore"):
            _check("find", found := driver.call("thread", targets, Deadline(self.patience.query)))
            threads = {pid: reply.value for pid, reply in found.items()}
            with (
                copying(freeze, threads, seconds) as (threads_held, deadline),
                guarded(self._exposed(pids), threads_held, _overrun),
            ):

                def filled() -> Iterator[int]:
                    for pid in self.state.cuda_pids:
                        if source:
                            source.fill_staged(
                                pid, frozen=threads_held.held and all(threads.values())
                            )
                        deadline.renew()
                        if pid in pids:
                            yield pids[pid]

                _check("restore", driver.call("restore", filled(), deadline, moves=self.moves))
                doubtful = states(driver, targets, CudaState.LOCKED, deadline)
                _confirm("restored", {*doubtful} | {*targets} - on_gpu(targets))
            _check("unlock", driver.call("unlock", targets, Deadline(self.patience.query)))
            running = Deadline(self.patience.query)
            _confirm("unlocked", states(driver, targets, CudaState.RUNNING, running))

    def _exposed(self, pids: Mapping[int, int]) -> dict[int, Ranges]:
        return {
            pids[pid]: [(each.start, each.end) for each in self.state.exposed if each.pid == pid]
            for pid in self.state.cuda_pids
            if pid in pids
        }

    def open_gates(self) -> None:
        """Once the job's parts can reach each other."""
        try:
            open_gates(self._restored, self.patience.peers)
        except Wrecked as error:
            raise RetryRestore(error.what, _CURE) from None


def _overrun(pid: int) -> RepriseError:
    """The image has that memory, so a second try is no use."""
    return RepriseError(f"pid {pid} has mapped memory where its GPU was.")


def _check(verb: str, replies: Mapping[int, DriverReply]) -> None:
    # Once unlocked, a process can run to its end before it has answered.
    failed = [(pid, reply) for pid, reply in replies.items() if not reply.ok]
    if said := [f"pid {pid}: {r}" for pid, r in failed if not (verb == "unlock" and is_dying(pid))]:
        raise RetryRestore(f"CUDA could not {verb} {'; '.join(said)}.", _CURE)


def _confirm(done: str, doubtful: Iterable[int]) -> None:
    for pid in doubtful:
        if not is_dying(pid):
            raise RetryRestore(f"CUDA reported that it had {done} pid {pid}, and has not.", _CURE)

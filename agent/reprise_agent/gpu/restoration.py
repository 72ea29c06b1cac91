"""Putting restored CUDA processes on the GPUs of their new allocation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from reprise_agent.gpu.driver import Call, Driver, DriverReply, Patience
from reprise_agent.gpu.errors import RetryRestore
from reprise_agent.gpu.holders import is_ending
from reprise_agent.gpu.suspension import Phase
from reprise_proto.v1.gpu_pb2 import GpuState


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
    descriptors: list[int] = field(default_factory=list)

    def resume(self, pids: Mapping[int, int], phase: Phase) -> None:
        """Restores all, then unlocks all. `pids` maps the job's own pids to the agent's."""
        if self.driver is None:
            return
        # A checkpointed process can still exit, and may have done so before CRIU froze it.
        targets = [pids[pid] for pid in self.state.cuda_pids if pid in pids]
        size = sum(gpu.used_bytes for gpu in self.state.gpus)
        with phase("gpu-restore"):
            timeout = self.patience.to_copy(size)
            _check("restore", self.driver.call("restore", targets, timeout, moves=self.moves))
            replies = self.driver.call("unlock", targets, self.patience.query)
            # Once unlocked, a process can run to its end before it has answered.
            _check("unlock", {pid: reply for pid, reply in replies.items() if not is_ending(pid)})


def _check(call: Call, replies: Mapping[int, DriverReply]) -> None:
    if failed := [f"pid {pid}: {reply}" for pid, reply in replies.items() if not reply.ok]:
        raise RetryRestore(
            f"CUDA could not {call} {'; '.join(failed)}.",
            "The checkpoint is unharmed. Check with nvidia-smi that the job's GPUs are free.",
        )

"""What of a job's surroundings goes with it."""

import os
import stat
from collections.abc import Mapping
from typing import Annotated

from reprise_core.options.fields import Options
from reprise_core.options.values import AGENT_ONLY, PATH, Flag, Location, Switch, Texts
from reprise_proto.v1.process_pb2 import FoundFile, ProcessPolicy

LONGEST_TRANSCRIPT = 256 << 20
_NCCL = "_REPRISE_NCCL"
"""Read by native/nccl/settings.c."""


class ProcessOptions(Options):
    carry: Annotated[
        Texts, PATH, Flag("A file or folder that travels with the job.", "PATH", repeatable=True)
    ] = ()
    exclude: Annotated[
        Texts, PATH, Flag("A path or pattern that must not travel.", "PATH", repeatable=True)
    ] = ()
    accept_changed_files: Annotated[
        Switch, Flag("Continue although the job's files cannot all go back to its checkpoint.")
    ] = False
    io_uring: Annotated[
        Switch, Flag("Allow io_uring and setuid programs. A ring cannot be saved.")
    ] = False
    nccl: Annotated[
        Switch, Flag("Save NCCL jobs of several ranks. Their collectives may be slower.")
    ] = False

    cuda_checkpoint: Annotated[Location | None, PATH, AGENT_ONLY] = None
    gpu_memory_headroom: Annotated[Switch, AGENT_ONLY] = False
    gpu_custom_storage: Annotated[Switch, AGENT_ONLY] = False

    def nccl_variables(self, given: Mapping[str, str]) -> dict[str, str]:
        """What to add to a job's environment, which may be that of the job that submitted it."""
        if not self.nccl:
            return {_NCCL: "0"} if _NCCL in given else {}
        # PyTorch would take a long freeze for a watchdog that hangs.
        return {_NCCL: "1", "TORCH_NCCL_ENABLE_MONITORING": "0"}

    def process_policy(self) -> ProcessPolicy:
        """Asked in the shim, before it writes anything."""
        return ProcessPolicy(
            carry=[os.fsencode(os.path.realpath(path)) for path in self.carry],
            exclude=[os.fsencode(os.path.realpath(path)) for path in self.exclude],
            accept_changed_files=self.accept_changed_files,
            outputs=[
                FoundFile(
                    path=os.readlink(b"/proc/self/fd/%d" % fd),
                    size=status.st_size,
                    mtime_ns=status.st_mtime_ns,
                )
                for fd in (1, 2)
                if stat.S_ISREG((status := os.fstat(fd)).st_mode)
            ],
        )

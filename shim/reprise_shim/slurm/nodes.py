"""Starting one of Reprise's own programs on the job's nodes, with Slurm's own `srun`."""

import os
import subprocess
from collections.abc import Mapping, Sequence

from reprise_proto.errors import RepriseError
from reprise_shim.slurm.commands import start_shielded
from reprise_shim.slurm.programs import slurms_own

_OF_THE_JOB = ("SLURM_JOB_", "SLURM_ARRAY_", "SLURM_CONF", "SLURM_CLUSTER_NAME", "SLURM_RESTART")
"""The other variables would shape this step like the job's own."""
_ONE_ON_EACH = (
    *("--overlap", "--whole", "--ntasks-per-node=1", "--cpu-bind=none", "--mpi=none", "--wait=0"),
    *("--kill-on-bad-exit=0", "--export=ALL", "--job-name=reprise", "--quiet"),
)


def start_on(
    count: int, options: Sequence[str], argv: Sequence[str], added: Mapping[str, str]
) -> "subprocess.Popen[bytes]":
    """Each of `count` tasks has all of the job's share of its node, and gets all of the input."""
    variables = {
        name: value
        for name, value in os.environ.items()
        if name.startswith(_OF_THE_JOB) or not name.startswith(("SLURM_", "SRUN_"))
    }
    sizes = (f"--nodes={count}", f"--ntasks={count}")
    command = (slurms_own("srun", variables), *sizes, *_ONE_ON_EACH, *options, *argv)
    try:
        return start_shielded(command, variables | dict(added))
    except OSError as error:
        raise RepriseError(f"cannot run srun: {error.strerror}.") from None

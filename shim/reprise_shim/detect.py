"""Finding out which scheduler runs this shim."""

import os

from reprise_core.settings import Settings
from reprise_shim import openssl
from reprise_shim.reporter import Reporter
from reprise_shim.scheduler import NoScheduler, Scheduler
from reprise_shim.slurm.scheduler import Slurm


def detect(settings: Settings, say: Reporter, known: Scheduler | None = None) -> Scheduler:
    """`known` is one that the caller has asked already. A pod comes before it."""
    if settings.kubernetes:
        openssl.leave_out("http.client")  # For its probes.
        from reprise_shim.pod.scheduler import Kubernetes

        return Kubernetes(settings, say)
    if known:
        return known
    if os.environ.get("SLURM_JOB_ID"):
        return Slurm(os.environ, settings.node_kinds, settings.agent_wait)
    return NoScheduler()

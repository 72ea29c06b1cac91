"""A site agent's probes, metrics and audit, the same on a node of Slurm and in a DaemonSet."""

import threading
from collections.abc import Callable
from typing import NamedTuple

import prometheus_client as prometheus

from reprise_agent.monitoring import endpoint
from reprise_agent.monitoring.audit import AuditLog
from reprise_agent.monitoring.auditor import Auditor
from reprise_agent.monitoring.counters import Counters
from reprise_agent.monitoring.gauges import Gauges, Naming
from reprise_agent.runs.observer import Observer
from reprise_agent.runs.registry import Registry
from reprise_core.settings import Settings


class Vitals(NamedTuple):
    """What differs between the kinds of site."""

    naming: Naming
    alive: Callable[[], bool] = lambda: True
    ready: Callable[[], bool] = lambda: True


class Monitor:
    """It counts before it is exposed, since an agent begins with what the last one left."""

    def __init__(self, settings: Settings) -> None:
        prometheus.disable_created_metrics()  # type: ignore[no-untyped-call]
        self.metrics = prometheus.CollectorRegistry()
        unwritten = prometheus.Counter(
            "reprise_audit_failures", "Lines that the audit log lacks.", registry=self.metrics
        )
        self.log = AuditLog(settings, unwritten.inc)
        self.auditor = Auditor(self.log)
        self.observers: list[Observer] = [Counters(self.metrics), self.auditor]
        prometheus.ProcessCollector(registry=self.metrics)

    def expose(self, registry: Registry, vitals: Vitals) -> None:
        settings = registry.node.settings
        per_job = settings.metrics_per_job
        per_job = settings.kubernetes if per_job is None else per_job
        self.metrics.register(Gauges(registry, vitals.naming if per_job else None))
        one_at_a_time = threading.Lock()

        def scrape() -> bytes:
            with one_at_a_time:  # Or a crowd of them would slow the checkpoints.
                return prometheus.generate_latest(self.metrics)

        def alive() -> bool:
            return registry.healthy and vitals.alive()

        pages: dict[str, endpoint.Page] = {
            "/metrics": scrape,
            "/healthz": lambda: b"" if alive() else None,
            "/readyz": lambda: b"" if alive() and vitals.ready() else None,
        }
        address = settings.http_address or ("::" if settings.kubernetes else "127.0.0.1")
        threading.Thread(
            target=endpoint.serve, args=(address, settings.http_port, pages), daemon=True
        ).start()

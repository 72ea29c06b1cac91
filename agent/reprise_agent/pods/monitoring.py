"""The agent's probes and its Prometheus metrics."""

import socket
import threading
import time
from collections.abc import Iterator, Sequence
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socketserver import TCPServer

import prometheus_client as prometheus
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from reprise_agent.jobs import victims
from reprise_agent.jobs.registry import Registry
from reprise_agent.pods.roll import Roll
from reprise_proto import summaries
from reprise_proto.errors import RepriseError
from reprise_proto.v1.agent_pb2 import Event

_SECONDS = (0.25, 0.5, 1, 2, 4, 8, 15, 30, 60, 120, 300, 600)


class Monitor(Collector):
    def __init__(self, registry: Registry, roll: Roll, vital: Sequence[threading.Thread]) -> None:
        self._roll = roll
        self._vital = vital
        self._metrics = prometheus.CollectorRegistry()
        self._metrics.register(self)
        prometheus.ProcessCollector(registry=self._metrics)
        events = registry.node.events.follow(replay=True, wanted=lambda: True)
        tally = _Tally(self._metrics)
        server = _server(registry.node.settings.http_port, self)
        for work in (server.serve_forever, lambda: tally.count(events)):
            threading.Thread(target=work, daemon=True).start()

    def answer(self, path: str) -> tuple[HTTPStatus, bytes]:
        """Neither probe asks the API server: its outage must not end an agent."""
        alive = all(thread.is_alive() for thread in self._vital)
        probes = {"/healthz": alive, "/readyz": alive and self._roll.listed.is_set()}
        if path in probes:
            return HTTPStatus.OK if probes[path] else HTTPStatus.SERVICE_UNAVAILABLE, b""
        if path == "/metrics":
            return HTTPStatus.OK, prometheus.generate_latest(self._metrics)
        return HTTPStatus.NOT_FOUND, b""

    def collect(self) -> Iterator[GaugeMetricFamily]:
        def gauge(name: str, meaning: str) -> GaugeMetricFamily:
            return GaugeMetricFamily(name, meaning, labels=("namespace", "pod"))

        unsaved = gauge("reprise_unsaved_seconds", "Work since the last checkpoint.")
        loss = gauge("reprise_eviction_cost_seconds", "What an eviction now would lose.")
        for tenant in self._roll.tenants:
            labels = (tenant.pod.metadata.namespace, tenant.pod.metadata.name)
            for run in (run for run in tenant.runs[-1:] if run.running):
                unsaved.add_metric(labels, time.time() - victims.unsaved_since(run))
                loss.add_metric(labels, victims.as_victim(run).seconds_lost)
        yield GaugeMetricFamily("reprise_jobs", "Jobs that run here.", len(loss.samples))
        yield from (unsaved, loss)


class _Tally:
    def __init__(self, metrics: prometheus.CollectorRegistry) -> None:
        def histogram(name: str, meaning: str, *labels: str) -> prometheus.Histogram:
            return prometheus.Histogram(name, meaning, labels, buckets=_SECONDS, registry=metrics)

        def counter(name: str, meaning: str) -> prometheus.Counter:
            return prometheus.Counter(name, meaning, registry=metrics)

        self._checkpoints = histogram("reprise_checkpoint_seconds", "Until durable.", "reason")
        self._restores = histogram("reprise_restore_seconds", "Until the job runs.")
        self._written = counter("reprise_written_bytes", "Added to the store.")
        self._failures = counter("reprise_failures", "Checkpoints and restores that failed.")

    def count(self, events: Iterator[Event]) -> None:
        for event in events:
            seconds = summaries.seconds(event.checkpoint)
            if event.kind == Event.KIND_CHECKPOINTED:
                self._checkpoints.labels(event.checkpoint.reason).observe(seconds)
                self._written.inc(event.checkpoint.written_bytes)
            elif event.kind == Event.KIND_RESTORED:
                self._restores.observe(seconds)
            elif event.kind == Event.KIND_FAILED:
                self._failures.inc()


def _server(port: int, monitor: Monitor) -> ThreadingHTTPServer:
    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            status, body = monitor.answer(self.path.partition("?")[0])
            self.send_response(status)
            self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_: object) -> None:
            pass

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if socket.has_dualstack_ipv6() else socket.AF_INET

        def server_bind(self) -> None:
            TCPServer.server_bind(self)  # HTTPServer's own would wait for a name server.

    try:
        return Server(("", port), Handler)
    except OSError as error:
        raise RepriseError(
            f"cannot listen on port {port}: {error.strerror}.", "Choose another with http-port."
        ) from None

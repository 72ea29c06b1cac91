"""Reading what a host's agent shows of itself."""

import json
import os
import subprocess
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from testbed import wait_until
from tests.desk import PATIENCE, PYTHON

TOOLS = Path(os.environ.get("TESTBED_TOOLS", "/opt/reprise-test"), "prometheus/usr/bin")
SHIPPED = Path(__file__).parents[2] / "integration/monitoring"

_GET = """
import socket, sys
with socket.create_connection((sys.argv[1], int(sys.argv[2])), 30) as link:
    link.sendall(f"GET {sys.argv[3]} HTTP/1.0\\r\\n\\r\\n".encode())
    sys.stdout.buffer.write(link.makefile("rb").read())
"""


def get(host, path, port=9464, address="127.0.0.1"):
    """The status and the body, or 0 if nobody listens."""
    argv = [PYTHON, "-IS", "-c", _GET, address, str(port), path]
    head, _, body = host.run(argv, user="bob", check=False).stdout.partition("\n\n")
    return int(head.split()[1]) if head else 0, body


def promtool(*args, **options):
    done = subprocess.run([TOOLS / "promtool", *args], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr


class Scrape:
    def __init__(self, text):
        self.text = text
        self.samples = [s for f in text_string_to_metric_families(text) for s in f.samples]

    @classmethod
    def of(cls, host):
        return cls(wait_until(lambda: get(host, "/metrics")[1], PATIENCE, "metrics"))

    def __call__(self, metric, /, **labels):
        """The sum of the series that have these labels. There must be one."""
        named = (s for s in self.samples if s.name == f"reprise_{metric}")
        values = [s.value for s in named if labels.items() <= s.labels.items()]
        assert values, f"no {metric} with {labels}"
        return sum(values)

    def since(self, earlier):
        return lambda metric, **labels: self(metric, **labels) - earlier(metric, **labels)

    @property
    def series(self):
        return {(s.name, *sorted(s.labels.items())) for s in self.samples}


def audit(host, path="/var/log/reprise/audit.log"):
    return [json.loads(line) for line in host.path(path).read_text("ascii").splitlines()]

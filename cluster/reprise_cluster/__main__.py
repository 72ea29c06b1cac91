"""What the chart's two Deployments run."""

import argparse
import signal
import sys
import threading
from pathlib import Path

from reprise_cluster import admission
from reprise_cluster.controller.loop import control
from reprise_cluster.injection.pod import Shim
from reprise_core.apiserver.client import ApiServer
from reprise_proto.errors import RepriseError
from reprise_proto.units import parse_size


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m reprise_cluster", description=__doc__)
    roles = parser.add_subparsers(dest="role", required=True)
    webhook = roles.add_parser("admission")
    webhook.add_argument("--port", type=int, required=True)
    webhook.add_argument("--tls", type=Path, required=True, help="has tls.crt and tls.key")
    webhook.add_argument("--image", required=True)
    webhook.add_argument("--pull-policy", required=True)
    webhook.add_argument("--gpu-memory", type=parse_size, required=True)
    roles.add_parser("controller").add_argument("--priority-boost", action="store_true")
    options = parser.parse_args()

    ending = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: ending.set())
    api = ApiServer.in_cluster()
    if options.role == "controller":
        control(api, ending, boost=options.priority_boost)
    else:
        shim = Shim(options.image, options.pull_policy, options.gpu_memory)
        admission.serve(options.port, options.tls, shim, api, ending)


if __name__ == "__main__":
    try:
        main()
    except RepriseError as error:
        sys.exit(f"reprise: {error}")

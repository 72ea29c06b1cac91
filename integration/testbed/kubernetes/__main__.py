"""A cluster to try things on. `up` keeps one until it is interrupted; the other verbs use it."""

import argparse
import contextlib
import json
import os
import signal
import sys
from pathlib import Path
from typing import Any

from testbed.kubernetes import Kubernetes

VARIABLE = "TESTBED_KUBERNETES"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m testbed.kubernetes", description=__doc__)
    verbs = parser.add_subparsers(dest="verb", required=True)
    for verb, meaning in (
        ("up", "start a cluster and install the chart"),
        ("sync", "upgrade the chart, with the source as it is now"),
    ):
        verbs.add_parser(verb, help=meaning).add_argument("--values", type=json.loads, default={})
    verbs.add_parser("run", help="run kubectl, helm or a shell beside the cluster").add_argument(
        "command", nargs=argparse.REMAINDER
    )
    for verb, meaning in (("shut-down", "shut a node down"), ("lose", "cut a node's power")):
        verbs.add_parser(verb, help=f"{meaning}, and delete it").add_argument("node")
    verbs.add_parser("heal", help="boot and uncordon the nodes")
    options = parser.parse_args()
    if options.verb == "up":
        return _up(options.values)
    if VARIABLE not in os.environ:
        parser.error(f"set {VARIABLE} as `up` says")
    cluster = Kubernetes.attach(Path(os.environ[VARIABLE]))
    match options.verb:
        case "run":
            terminal: dict[str, Any] = {"stdin": None, "start_new_session": False}
            return cluster.control.popen(
                options.command, cwd=Path.cwd(), env=cluster.environment, **terminal
            ).wait()
        case "sync":
            cluster.install(options.values)
        case "heal":
            cluster.heal()
        case "shut-down":
            cluster.shut_down(options.node)
            cluster.forget(options.node)
        case "lose":
            cluster.nodes[options.node].lose()
            cluster.forget(options.node)
    return 0


def _up(values: dict[str, object]) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), Kubernetes.started() as cluster:
        print(f"export {VARIABLE}={cluster.state}", flush=True)
        try:
            cluster.install(values)
        except TimeoutError as error:  # The cluster is still the place to find out why.
            print(error, file=sys.stderr)
        print(f"Ready. Logs are in {cluster.logs}. To end it: kill {os.getpid()}", file=sys.stderr)
        while True:
            signal.pause()
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except RuntimeError as error:
        sys.exit(str(error))

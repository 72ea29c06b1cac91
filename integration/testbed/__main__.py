"""Bring up a cluster and open a shell on its login host. Leaving the shell ends the cluster."""

import argparse
import os
import signal
import sys
from pathlib import Path

from testbed import Cluster


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m testbed", description=__doc__)
    parser.add_argument("--reprise", type=Path, help="the executable; without it, no agents run")
    parser.add_argument("--user", default="alice", choices=["alice", "bob", "root"])
    parser.add_argument("--slurm-conf", action="append", default=[], metavar="LINE")
    parser.add_argument("--keep", action="store_true", help="leave the state folder behind")
    options = parser.parse_args()
    reprise = options.reprise and options.reprise.absolute()
    with Cluster(reprise, slurm_conf="\n".join(options.slurm_conf), keep=options.keep) as cluster:
        print(f"Slurm is up on n1 and n2. Logs are in {cluster.logs}.", file=sys.stderr)
        # Job control needs a terminal whose process groups are inside the PID namespace.
        shell = ["script", "--quiet", "--return", "/dev/null"] if os.isatty(0) else ["bash"]
        process = cluster.login.popen(
            shell,
            user=options.user,
            env={"TERM": os.environ.get("TERM", "dumb")},
            stdin=None,
            start_new_session=False,
        )
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        return process.wait()


if __name__ == "__main__":
    try:
        sys.exit(main())
    except RuntimeError as error:
        sys.exit(str(error))

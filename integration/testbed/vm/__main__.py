"""Build the guests' disks, bring the site up, or run a command on a site that is up."""

import argparse
import os
import signal
import sys
from pathlib import Path

from testbed.host import SYSTEM_PATH, Host, spawning_beside
from testbed.vm import VirtualSite, disks

_BUILDS = {"site": VirtualSite.build, "workstation": disks.build_workstation}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m testbed.vm", description=__doc__)
    parser.add_argument("--images", type=Path, default=Path("/opt/reprise-test/site"))
    verbs = parser.add_subparsers(dest="verb", required=True)
    verbs.add_parser("build").add_argument("disk", choices=_BUILDS)
    verbs.add_parser("up")
    on = verbs.add_parser("on")
    on.add_argument("folder", type=Path, help="as `up` printed it")
    on.add_argument("guest", metavar="[USER@]head|n1|n2")
    on.add_argument("script")
    options = parser.parse_args()
    if options.verb == "build":
        _BUILDS[options.disk](options.images)
        return 0
    if options.verb == "on":
        return _run(options.folder, options.images, options.guest, options.script)
    with VirtualSite.started(options.images) as site:
        print(f"The site is up, until this is interrupted. Its folder is {site.folder}", flush=True)
        signal.pthread_sigmask(signal.SIG_BLOCK, endings := {signal.SIGINT, signal.SIGTERM})
        signal.sigwait(endings)
    return 0


def _run(folder: Path, images: Path, where: str, script: str) -> int:
    here = Host("here", os.getpid(), [], folder, SYSTEM_PATH, spawning_beside(os.getpid()))
    user, _, name = where.rpartition("@")
    ended = VirtualSite(here, folder, images).guests[name].run(script, user or "root", check=False)
    sys.stdout.write(ended.stdout)
    sys.stderr.write(ended.stderr)
    return ended.returncode


if __name__ == "__main__":
    sys.exit(main())

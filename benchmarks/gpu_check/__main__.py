"""Checks Reprise on this machine's GPU, with no network. Run it with a Python that has PyTorch.

Exits 0 if every check passed, 1 if any failed, and 2 if the rest passed but some could not run.
"""

import argparse
import json
import os
import platform
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

import libraries

LAST_RESORT_SECONDS = 5
CHECKS = ["questions", "driver", "round-trip", "gate", "shared-gpu"]
CHECKS += ["ddp-1", "ddp-2", "fsdp-2", "pipeline-4"]
CHECKS += ["training", "workers", "monitor", "site", "custom-storage", "threads", "times"]
CHECKS += libraries.KINDS


def main():
    options = parse()
    deadline = time.monotonic() + options.seconds - LAST_RESORT_SECONDS
    work = Path(tempfile.mkdtemp(prefix="reprise-gpu-check-", dir=options.scratch)).absolute()
    try:
        python = install(work, deadline)
        plan = vars(options) | {"work": work, "python": sys.executable, "deadline": deadline}
        return supervise(
            [python, "-Es", work / "checks.py", json.dumps(plan, default=str)], deadline
        )
    finally:
        shutil.rmtree(work, ignore_errors=True)


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--gigabytes", type=float, nargs="+", default=[1, 8, 32], help="the sizes to time")
    add("--cuts", type=int, default=6, help="of each NCCL job (default: %(default)s)")
    add("--only", nargs="+", choices=CHECKS, default=CHECKS)
    add("--seconds", type=float, default=570, help="for everything (default: %(default)s)")
    add("--scratch", type=folder, default="/var/tmp", help="for the installation and the images")
    add("--report", type=Path, default="build/gpu-check", help="for report.json and logs.tar.gz")
    return parser.parse_args()


def folder(text):
    if not (os.path.isdir(text) and os.access(text, os.W_OK)):
        raise argparse.ArgumentTypeError(f"{text} is not a folder that you can write to")
    return text


def install(work, deadline):
    """Into an environment of its own, so that neither side's packages can spoil the other's."""
    with zipfile.ZipFile(sys.argv[0]) as bundle:
        bundle.extractall(work)
    wanted, version = (work / "python-version").read_text(), platform.python_version()
    if not version.startswith(f"{wanted}."):
        sys.exit(f"This bundle is for Python {wanted}, and {sys.executable} is {version}.")
    python, wheels = work / "venv/bin/python", work / "wheels"
    pip = [python, "-I", next(wheels.glob("pip-*.whl")) / "pip", "--isolated", "--quiet"]
    offline = ["--no-index", "--no-cache-dir", "--disable-pip-version-check", "--no-compile"]
    try:
        for argv in (
            [sys.executable, "-m", "venv", "--without-pip", work / "venv"],
            [*pip, "install", *offline, *wheels.glob("*.whl")],
        ):
            subprocess.run(argv, check=True, timeout=deadline - time.monotonic())
    except subprocess.CalledProcessError:
        sys.exit("The bundle could not be installed.")
    except subprocess.TimeoutExpired:
        sys.exit("The time ran out while the bundle was being installed.")
    return python


def supervise(argv, deadline):
    """The checks keep their own time. This is for one that is stuck in the driver."""
    checks = subprocess.Popen(argv, start_new_session=True)
    try:
        return checks.wait(deadline - time.monotonic())
    except subprocess.TimeoutExpired:
        os.killpg(checks.pid, signal.SIGKILL)
        sys.exit("The time ran out, and the last check did not end.")
    except KeyboardInterrupt:
        checks.send_signal(signal.SIGINT)  # It ends its jobs.
        return checks.wait(60)


if __name__ == "__main__":
    sys.exit(main())

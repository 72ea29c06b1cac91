"""Where tests/tools/kubernetes.mk puts the cluster's programs."""

import os
from pathlib import Path

from testbed.host import SYSTEM_PATH

TOOLS = Path(os.environ.get("TESTBED_TOOLS", "/opt/reprise-test"))
NETWORK_PLUGINS = TOOLS / "kubernetes/lib/cni"
BUSYBOX = TOOLS / "containerd/bin/busybox"
SEARCH_PATH = f"{TOOLS}/kubernetes/bin:{TOOLS}/containerd/usr/bin:{SYSTEM_PATH}"


def require() -> None:
    if not all((TOOLS / name / "ready").exists() for name in ("kubernetes", "containerd")):
        raise RuntimeError(f"Kubernetes is not in {TOOLS}. Run: make kubernetes-tools")

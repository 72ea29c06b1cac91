"""The agent as a DaemonSet, and the shim in a pod."""

from pathlib import Path
from typing import Annotated

from reprise_core.options.fields import Options
from reprise_core.options.values import AGENT_ONLY, PATH, Duration, Location, Switch


class KubernetesOptions(Options):
    kubernetes: Annotated[Switch, AGENT_ONLY] = False
    node_shutdown_grace: Annotated[Duration, AGENT_ONLY] = 15.0
    pods_dir: Annotated[Location, PATH, AGENT_ONLY] = Path("/var/lib/kubelet/pods")

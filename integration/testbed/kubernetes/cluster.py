"""The cluster as a whole, and what can happen to its nodes."""

import contextlib
import json
import signal
import subprocess
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, Self

from reprise_core.apiserver.client import STRATEGIC, Json, path_of, unless_gone
from reprise_core.apiserver.objects import Object
from testbed import cgroups
from testbed.host import Host, spawning_beside
from testbed.kubernetes import control, images, tools
from testbed.kubernetes.images import Image
from testbed.kubernetes.node import SHUTDOWN_SECONDS, Node
from testbed.namespaces import Site
from testbed.waiting import wait_until

SYSTEM = "reprise-system"
"""The namespace that the chart is installed in."""

_WORKLOADS = "app.kubernetes.io/name!=reprise"
_ENDED = ("Succeeded", "Failed")


class Kubernetes:
    """`state` is a folder that all nodes share, under the same path as outside."""

    def __init__(self, state: Path, host: Host) -> None:
        self.state = state
        self.logs = state / "logs"
        self.store = state / "store"
        self.control = host
        self.api = control.Administrator(host, state / "kubernetes")
        self.nodes = {node.name: node for node in (Node(n, state, host) for n in (1, 2))}
        self.values: Mapping[str, object] | None = None
        self.release: Path | None = None
        self.environment = {"KUBECONFIG": f"{state}/kubernetes/kubeconfig"}

    @classmethod
    @contextlib.contextmanager
    def started(cls, *, keep: bool = False) -> Iterator[Self]:
        """A new cluster, with the images of `images` but without Reprise."""
        tools.require()
        cgroups.require()
        with Site(keep=keep) as site:
            host = site.add_host("control")
            host.search_path = tools.SEARCH_PATH
            folder = site.state / "kubernetes"
            api_server = control.start_api_server(host, folder, site.logs)
            (folder / "pid").write_text(str(host.pid))
            cluster = cls(site.state, host)
            for node in cluster.nodes.values():
                node.boot()
            cluster.load(images.pause(), images.busybox(), images.python())
            control.start_controllers(host, folder, site.logs, api_server)
            cluster.heal()
            yield cluster

    @classmethod
    def attach(cls, state: Path) -> Self:
        """To a cluster that another process has started, and will end."""
        pid = int((state / "kubernetes/pid").read_text())
        spawn = spawning_beside(pid)
        return cls(state, Host("control", pid, [], state / "home", tools.SEARCH_PATH, spawn))

    def run(self, *argv: str | Path, **options: Any) -> "subprocess.CompletedProcess[str]":
        """Such as kubectl or helm, as the administrator. `options` are those of `Host.run`."""
        return self.control.run(argv, env=self.environment, **options)

    def kubectl(self, *args: str, input: str = "") -> str:
        return self.run("kubectl", *args, input=input).stdout

    def api_as(self, account: str, *flags: str) -> control.Administrator:
        """With one of Reprise's service accounts. `flags` are for `kubectl create token`."""
        token = self.kubectl("create", "token", account, f"--namespace={SYSTEM}", *flags)
        return control.Administrator(self.control, self.state / "kubernetes", token)

    def load(self, *loaded: Image) -> None:
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda node: node.load(*loaded), self.nodes.values()))

    def install(
        self, values: Mapping[str, object] | None = None, release: Path | None = None
    ) -> None:
        """Installs or upgrades the chart, with an image of the source as it is now.

        `values` are laid over those that make `store` the site's store. `release` is a folder from
        tests/tools/api.mk, whose chart and image are used instead.
        """
        chart = (release / "kubernetes" if release else images.INTEGRATION) / "chart"
        image = images.reprise(self.state / "layers", release)
        self.load(image)
        self.store.mkdir(exist_ok=True)
        self.store.chmod(0o1777)
        repository, tag = image.name.split(":")
        own = {
            "image": {"repository": repository, "tag": tag},
            "store": {"volume": {"hostPath": {"path": str(self.store)}}},
            "admission": {"replicas": 1},
            "agent": {"maxUnavailable": 2},
        }
        if values and "store" in values:
            del own["store"]
        files = [self.state / "values-own.json", self.state / "values.json"]
        for file, content in zip(files, (own, values or {}), strict=True):
            file.write_text(json.dumps(content))
        self.run(
            *("helm", "upgrade", "--install", "reprise", chart),
            *(f"--namespace={SYSTEM}", "--create-namespace", *(f"--values={f}" for f in files)),
        )
        self.values, self.release = values, release
        self.wait_for_reprise()

    def wait_for_reprise(self) -> None:
        """Until all that the chart runs is up to date and ready, and nothing older is left."""

        def rolled_out() -> bool:
            kinds = ("daemonsets", "deployments")
            sets = [each for k in kinds for each in self.api.items(path_of("apps/v1", k, SYSTEM))]
            pods = [Object(**pod) for pod in self._pods(namespace=SYSTEM)]
            up = sum(node.is_up for node in self.nodes.values())
            return all(_is_rolled_out(each, up) for each in sets) and all(
                pod.status.holds("Ready") and not pod.metadata.deletion_timestamp for pod in pods
            )

        def served() -> bool:
            """Endpoints follow a pod's readiness, and admission is called through them."""
            slices = self.api.items(path_of("discovery.k8s.io/v1", "endpointslices", SYSTEM))
            return all(
                any(end["conditions"].get("ready") for end in each.get("endpoints") or ())
                for each in slices
                if each["metadata"]["name"].startswith("reprise-admission")
            )

        wait_until(lambda: rolled_out() and served(), 180, f"the pods in {SYSTEM} to be ready")

    def agent_on(self, node: str) -> Json:
        """The agent's pod."""
        agents = self._pods(node, SYSTEM, labelSelector="app.kubernetes.io/component=agent")
        return agents[0]

    def cordon(self, node: str, closed: bool = True) -> None:
        self.api.patch(path_of("v1", "nodes", name=node), {"spec": {"unschedulable": closed}})

    def drain(self, node: str, grace: int = 15, selector: str = _WORKLOADS) -> None:
        """`kubectl drain`, which returns when the pods are gone. The node stays cordoned.

        By default Reprise's own pods are spared, as if they ran on a node that is never drained.
        """
        flags = ("--ignore-daemonsets", "--delete-emptydir-data", "--force")
        chosen = f"--pod-selector={selector}"
        self.kubectl("drain", node, f"--grace-period={grace}", chosen, *flags)

    def shut_down(self, node: str, *, together: bool = False) -> None:
        """The kubelet's graceful shutdown, and then no power.

        The agent gets SIGTERM after the other pods have ended, or `together` with them, and then
        the power goes after SHUTDOWN_SECONDS instead of twice that.
        """
        machine = self.nodes[node]
        agent = self.agent_on(node)["status"]["containerStatuses"][0] if together else None
        deadline = time.monotonic() + SHUTDOWN_SECONDS * (1 if together else 2)
        machine.announce_shutdown()
        if agent:
            machine.signal_container(agent["containerID"], signal.SIGTERM)

        def over() -> bool:
            pods = [p for p in self._pods(node) if p["metadata"]["namespace"] != SYSTEM]
            ended = all(pod["status"]["phase"] in _ENDED for pod in pods)
            return ended or time.monotonic() > deadline

        wait_until(over, 3 * SHUTDOWN_SECONDS)
        machine.lose()

    def forget(self, node: str) -> None:
        """For a node that is off: deletes it as a cloud does, and then its pods.

        Kubernetes' collector of orphaned pods takes the same steps, but a minute later.
        """
        self.api.delete(path_of("v1", "nodes", name=node))
        lost = {"type": "DisruptionTarget", "status": "True", "reason": "DeletionByPodGC"}
        for pod in self._pods(node):
            path = path_of("v1", "pods", pod["metadata"]["namespace"], pod["metadata"]["name"])
            with unless_gone():
                if pod["status"]["phase"] not in _ENDED:
                    status = {"phase": "Failed", "conditions": [lost]}
                    self.api.patch(f"{path}/status", {"status": status}, STRATEGIC)
                self.api.delete(path, gracePeriodSeconds="0")

    def heal(self) -> None:
        """Boots and uncordons the nodes, and waits until they and Reprise are ready."""
        for name, node in self.nodes.items():
            if not node.is_up:
                with unless_gone():  # Or its last word would pass for readiness.
                    self.forget(name)
                node.boot()
        for name in self.nodes:
            wait_until(partial(self._takes_pods, name), 120, f"{name} to be ready")
        self.wait_for_reprise()

    def _takes_pods(self, name: str) -> bool:
        node = self.api.find(path_of("v1", "nodes", name=name))
        if node and node["spec"].get("unschedulable"):
            self.cordon(name, False)
        return bool(node and Object(**node).status.holds("Ready") and "taints" not in node["spec"])

    def _pods(self, node: str = "", namespace: str = "", **query: str) -> list[Json]:
        where = f"spec.nodeName={node}" if node else ""
        return list(self.api.items(path_of("v1", "pods", namespace), fieldSelector=where, **query))


def _is_rolled_out(pods: Json, nodes: int) -> bool:
    """For a Deployment or a DaemonSet."""
    status, wanted = pods["status"], pods["spec"].get("replicas", nodes)
    counts = ["updatedReplicas", "readyReplicas", "replicas"]
    if "replicas" not in pods["spec"]:
        counts = ["updatedNumberScheduled", "numberReady"]
    current = status.get("observedGeneration") == pods["metadata"]["generation"]
    return current and all(status.get(count, 0) == wanted for count in counts)

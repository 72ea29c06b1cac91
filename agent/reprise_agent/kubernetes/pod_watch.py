"""The pods on this node that have opted in.

Each is also kept in the runtime folder, so that an agent that starts while the API server is away
can still checkpoint running jobs.
"""

import threading
from collections.abc import Callable

import structlog
from pydantic import ValidationError

from reprise_agent.kubernetes.tracked_pod import TrackedPod
from reprise_agent.linux.replace import replace_file
from reprise_agent.runs.registry import Registry
from reprise_core.apiserver import names
from reprise_core.apiserver.client import ApiServer, path_of
from reprise_core.apiserver.pod import Pod


class PodWatch:
    def __init__(self, registry: Registry, api: ApiServer, on_change: Callable[[], None]) -> None:
        self.listed = threading.Event()
        self._registry = registry
        self._api = api
        self._on_change = on_change
        self._tracked_pods: dict[str, TrackedPod] = {}
        self._folder = registry.node.settings.runtime_dir / "pods"
        self._folder.mkdir(0o700, exist_ok=True)
        for path in self._folder.glob("*.json"):
            self._add(Pod.model_validate_json(path.read_bytes()))

    @property
    def tracked_pods(self) -> list[TrackedPod]:
        return list(self._tracked_pods.values())

    def follow(self) -> None:
        path = path_of("v1", "pods")
        wanted = {
            "labelSelector": f"{names.ENABLED}=true",
            "fieldSelector": f"spec.nodeName={self._registry.node.name}",
        }
        for listed in self._api.follow(path, **wanted):
            for uid in self._tracked_pods.keys() - listed.keys():
                self._remove(uid)
            for uid, item in listed.items():
                known = (
                    self._tracked_pods[uid].pod.metadata.resource_version
                    if uid in self._tracked_pods
                    else ""
                )
                if item["metadata"]["resourceVersion"] != known:
                    try:
                        self._add(Pod.model_validate(item))
                    except ValidationError as error:  # One odd pod must not hide the others.
                        structlog.get_logger().warning("pod passed over", uid=uid, why=str(error))
            self.listed.set()

    def _add(self, pod: Pod) -> None:
        uid = pod.metadata.uid
        self._tracked_pods.setdefault(uid, TrackedPod(pod, self._registry, self._api)).update(pod)
        replace_file(self._folder / f"{uid}.json", pod.model_dump_json(by_alias=True).encode())
        self._on_change()

    def _remove(self, uid: str) -> None:
        """A pod that was deleted by force, or lost its label, is served while its job lives."""
        if not self._tracked_pods[uid].runs:
            del self._tracked_pods[uid]
            (self._folder / f"{uid}.json").unlink()
            self._on_change()

"""A Kubernetes cluster, drilled through `kubectl`, which knows every way to log in.

Each job is a Job, evicted through the Eviction API as by a drain. Its pods are born with a
scheduling gate, which is the moment at which their nodes can be chosen.
"""

import contextlib
import fnmatch
import json
import secrets
import subprocess
import time
from collections.abc import Sequence
from typing import Any

from reprise_cluster.injection.editing import Json
from reprise_cluster.injection.kinds import JOB
from reprise_cluster.injection.pod import Shim
from reprise_cluster.injection.workload import prepare
from reprise_cluster.payload import LAUNCHER
from reprise_core.apiserver import names
from reprise_core.settings import Settings
from reprise_drill import job
from reprise_drill.kinds import Node, kernel_series
from reprise_drill.matrix import Sighting, State
from reprise_proto.errors import Cause, RepriseError
from reprise_shim import job_env
from reprise_shim.reporter import Reporter

LABEL = "reprise.dev/drill"
_JOB_LABEL = "batch.kubernetes.io/job-name"
_CLUSTER_JOB = (f"{names.PAYLOAD_FOLDER}/bin/python", "-m", job.__name__)
_GPU = "nvidia.com/gpu"
_HOST = "kubernetes.io/hostname"
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_GATE = {"name": LABEL}
_NOBODY = 65532
_KUBECTL_SECONDS = 60
_CLEARING_SECONDS = 120
_LONGEST_LIFE = 3600
"""Beyond its waits in the queue. Kubernetes then ends a Job whose drill was killed."""


class Kubernetes:
    poll_seconds = 1.0

    def __init__(self, settings: Settings, say: Reporter) -> None:
        self._settings = settings
        self._say = say
        self._name = f"reprise-drill-{secrets.token_hex(4)}"
        self._image = settings.image or self._admissions_image()
        self._taints: dict[str, list[Json]] = {}
        self._hosts: dict[str, str] = {}
        self._first_nodes: dict[int, Sequence[str]] = {}
        self._pods: dict[str, list[Json]] = {}
        self._evicted: dict[int, Json] = {}
        self._logs: dict[str, str] = {}
        self._placed: dict[int, str] = {}

    def named(self) -> list[str]:
        return (self._settings.nodes or "").replace(",", " ").split()

    def nodes(self) -> list[Node]:
        found = []
        for node in self._get("nodes", "--selector=kubernetes.io/os=linux"):
            name, labels = node["metadata"]["name"], node["metadata"].get("labels", {})
            self._taints[name], system = _taints(node), node["status"]["nodeInfo"]
            if "node-role.kubernetes.io/control-plane" in {t["key"] for t in _taints(node)}:
                continue
            if self._settings.with_gpu and node["status"]["allocatable"].get(_GPU, "0") == "0":
                continue
            self._hosts[name] = labels.get(_HOST, name)
            patterns = self._settings.node_kinds or names.LIKENESS
            keys = {key for pattern in patterns for key in fnmatch.filter(labels, pattern)}
            traits = [f"{key}={labels[key]}" for key in sorted(keys - {"kubernetes.io/arch"})]
            traits.insert(0, kernel_series(system["kernelVersion"]))
            found.append(Node(name, system["architecture"], tuple(traits), _trouble(node)))
        return found

    def submit(self, number: int, nodes: Sequence[str]) -> None:
        gpu = self._settings.with_gpu
        pod = _pod(self._image, [*_CLUSTER_JOB, *job.cluster_job_arguments(gpu)], with_gpu=gpu)
        manifest = self._job(number, self._job_name(number), pod)
        manifest["spec"]["template"]["spec"]["schedulingGates"] = [_GATE]
        self._create(manifest)
        self._first_nodes[number] = nodes

    def look(self) -> None:
        pods = self._get("pods", f"--selector={LABEL}={self._name}")
        self._pods = {}
        for pod in sorted(pods, key=lambda pod: pod["metadata"]["creationTimestamp"]):
            self._pods.setdefault(pod["metadata"]["labels"][_JOB_LABEL], []).append(pod)

    def sighting(self, number: int) -> Sighting:
        evicted = self._evicted.get(number)
        earlier = self._logs.get(_name_of(evicted), "") if evicted else ""
        if (pod := self._current(number)) is None:
            return self._without_pod(number, earlier)
        if _GATE in pod["spec"].get("schedulingGates", []):
            if evicted:
                return Sighting(State.PARKED, output=earlier)
            self.send(number, self._first_nodes[number])
            return Sighting(State.ACTIVE)
        if not (node := pod["spec"].get("nodeName", "")):
            conditions = pod["status"].get("conditions", [])
            said = " ".join(c.get("message", "") for c in conditions if c["status"] == "False")
            return Sighting(State.QUEUED, said, output=earlier)
        self._placed[number] = node
        ended = pod["status"]["phase"] in ("Succeeded", "Failed")
        output = earlier + self._log(pod)
        if evicted and f"\n{job.BEGAN} " in output[len(earlier) - 1 :]:
            output += self._checkpoints_failure(number)
        return Sighting(State.ENDED if ended else State.ACTIVE, _condition(pod), node, output)

    def evict(self, number: int) -> None:
        pod = self._current(number)
        assert pod
        name, namespace = _name_of(pod), pod["metadata"]["namespace"]
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        path = f"--raw=/api/v1/namespaces/{namespace}/pods/{name}/eviction"
        self._kubectl("create", path, "--filename=-", given=eviction)
        self._evicted[number] = pod

    def send(self, number: int, nodes: Sequence[str]) -> None:
        """While it has a gate, a pod's affinity may be narrowed and its tolerations widened."""
        pod = self._current(number)
        assert pod
        spec = pod["spec"]
        terms = spec.get("affinity", {}).get("nodeAffinity", {}).get(_REQUIRED, {})
        own = terms.get("nodeSelectorTerms", [{}])
        # By label, since a term can name only one node, and no term may be added.
        among = {"key": _HOST, "operator": "In", "values": [self._hosts[node] for node in nodes]}
        narrowed = [t | {"matchExpressions": [*t.get("matchExpressions", []), among]} for t in own]
        change = {
            "affinity": {"nodeAffinity": {_REQUIRED: {"nodeSelectorTerms": narrowed}}},
            "tolerations": [*spec.get("tolerations", []), *self._tolerations(nodes)],
            "schedulingGates": [gate for gate in spec["schedulingGates"] if gate != _GATE],
        }
        words = ("patch", "pod", _name_of(pod), "--type=merge", "--patch-file=/dev/stdin")
        self._kubectl(*words, given={"spec": change})

    def cancel(self, number: int) -> None:
        self._kubectl("delete", "job", self._job_name(number), "--wait=false")

    def clear(self) -> None:
        try:
            self._delete_all()
            if self._placed:
                try:
                    self._remove_checkpoints()
                finally:
                    self._delete_all()
        except RepriseError as error:
            cure = f"kubectl delete jobs --selector={LABEL}={self._name}"
            self._say(f"cannot clean up: {error.what}\nCheckpoints expire in a day. Run: {cure}")

    def _remove_checkpoints(self) -> None:
        """Only a pod with a job's identity can reach its place in the store."""
        removals = []
        for number, node in self._placed.items():
            first = self._evicted[number]["spec"]["nodeName"] if number in self._evicted else node
            pod = _pod(self._image, (LAUNCHER, "rm", "-"))
            pod |= {"nodeName": first, "tolerations": self._tolerations([first])}
            removals.append(self._job(number, f"{self._job_name(number)}-rm", pod))
        self._create({"apiVersion": "v1", "kind": "List", "items": removals})
        deadline, left = time.monotonic() + _CLEARING_SECONDS, {_name_of(r) for r in removals}
        while left:
            if time.monotonic() > deadline:
                raise RepriseError(f"the Job {min(left)} has not removed its checkpoints.")
            time.sleep(self.poll_seconds)
            self.look()
            for name, (pod, *_) in self._pods.items():
                if name in left and pod["status"]["phase"] in ("Succeeded", "Failed"):
                    left.remove(name)
                    if pod["status"]["phase"] == "Failed" and "no job" not in self._log(pod):
                        self._say(f"the Job {name} could not clean the store: {self._log(pod)}")

    def _delete_all(self) -> None:
        """With their pods, each of which could otherwise still write a checkpoint."""
        selector = f"--selector={LABEL}={self._name}"
        self._kubectl("delete", "jobs", selector, "--wait=false")
        deadline = time.monotonic() + _CLEARING_SECONDS
        while pods := self._get("pods", selector):
            if time.monotonic() > deadline:
                raise RepriseError(f"the pod {_name_of(pods[0])} does not go away.")
            time.sleep(self.poll_seconds)

    def _job_name(self, number: int) -> str:
        return f"{self._name}-{number}"

    def _current(self, number: int) -> Json | None:
        """Its first pod, or after the eviction its second."""
        evicted = _name_of(self._evicted[number]) if number in self._evicted else ""
        pods = self._pods.get(self._job_name(number), [])
        return next((pod for pod in pods if _name_of(pod) != evicted), None)

    def _without_pod(self, number: int, output: str) -> Sighting:
        found = self._get("jobs", f"--field-selector=metadata.name={self._job_name(number)}")
        if not found:
            return Sighting(State.ENDED, "Its Job was deleted.", output=output)
        for condition in found[0]["status"].get("conditions", []):
            if condition["type"] in ("Failed", "Complete") and condition["status"] == "True":
                return Sighting(State.ENDED, condition.get("message", ""), output=output)
        if refusals := self._events(number, "FailedCreate"):
            return Sighting(State.QUEUED, refusals[-1], output=output)
        if found[0]["spec"].get("suspend"):
            return Sighting(State.QUEUED, "Its Job is suspended.", output=output)
        return Sighting(State.ACTIVE, "Its Job has made no pod.", output=output)

    def _checkpoints_failure(self, number: int) -> str:
        """As the evicted pod said it, in a log that went with it."""
        failures = self._events(number, "CheckpointFailed")[-1:]
        return "".join(json.dumps({"reprise": "not-stopped", "text": f}) + "\n" for f in failures)

    def _events(self, number: int, reason: str) -> list[str]:
        chosen = f"--field-selector=involvedObject.name={self._job_name(number)},reason={reason}"
        return [event["message"] for event in self._get("events", chosen)]

    def _log(self, pod: Json) -> str:
        if pod["status"]["phase"] != "Pending":
            with contextlib.suppress(RepriseError):  # Its container may never have started.
                self._logs[_name_of(pod)] = self._kubectl(
                    "logs", _name_of(pod), "--container=drill"
                )
        return self._logs.get(_name_of(pod), "")

    def _tolerations(self, nodes: Sequence[str]) -> list[Json]:
        """Of the taints that set GPU and spot nodes aside, and not of those that mean trouble."""
        keys = {taint["key"] for node in nodes for taint in self._taints[node]}
        return [{"key": key, "operator": "Exists"} for key in sorted(keys)]

    def _job(self, number: int, name: str, pod: Json) -> Json:
        labels = {names.ENABLED: "true", LABEL: self._name}
        options = {"name": self._job_name(number), "every": "never", "expire": "1d"}
        manifest: Json = {
            "apiVersion": "batch/v1",
            "kind": "Job",
            "metadata": {
                "name": name,
                "labels": labels,
                "annotations": {f"reprise.dev/{key}": value for key, value in options.items()},
            },
            "spec": {
                "backoffLimit": 0,
                "activeDeadlineSeconds": int(2 * self._settings.queue_wait) + _LONGEST_LIFE,
                "ttlSecondsAfterFinished": _LONGEST_LIFE,
                "template": {"metadata": {"labels": labels}, "spec": pod},
            },
        }
        if self._settings.image:
            prepare(manifest, JOB, Shim(self._image), with_shim=True)
        return manifest

    def _admissions_image(self) -> str:
        metadata = {"name": self._name, "labels": {names.ENABLED: "true"}}
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata}
        answer = self._create(pod | {"spec": _pod("unknown", _CLUSTER_JOB)}, "--dry-run=server")
        for container in json.loads(answer)["spec"].get("initContainers", []):
            if container["name"] == "reprise":
                return str(container["image"])
        raise RepriseError(
            "Reprise's admission does not change this namespace's pods.",
            "Install the chart. If it runs without admission, name its image with --image.",
        )

    def _create(self, manifest: Json, *options: str) -> str:
        return self._kubectl("create", "--filename=-", "--output=json", *options, given=manifest)

    def _get(self, plural: str, selector: str) -> list[Json]:
        return list(json.loads(self._kubectl("get", plural, selector, "--output=json"))["items"])

    def _kubectl(self, *words: str, given: Any = None) -> str:
        namespace = self._settings.namespace
        try:
            result = subprocess.run(
                ["kubectl", *([f"--namespace={namespace}"] if namespace else []), *words],
                input=json.dumps(given) if given else "",
                capture_output=True,
                text=True,
                errors="replace",
                env=job_env.job_environment(),
                timeout=_KUBECTL_SECONDS,
                process_group=0,  # Ctrl-C is for the drill, which has yet to clean up.
            )
        except OSError as error:
            raise RepriseError(
                f"cannot run kubectl: {error.strerror}.", "Put it on the PATH."
            ) from None
        except subprocess.TimeoutExpired:
            late = f"`kubectl {words[0]}` did not answer in {_KUBECTL_SECONDS} s."
            raise RepriseError(late, cause=Cause.DEADLINE_EXCEEDED) from None
        if result.returncode:
            said = result.stderr.strip().rpartition("\n")[2]
            raise RepriseError(f"`kubectl {words[0]}` failed: {said}", cause=Cause.UNAVAILABLE)
        return result.stdout


def _pod(image: str, command: Sequence[str], *, with_gpu: bool = False) -> Json:
    """It meets the Pod Security level `restricted`."""
    limits = {"memory": f"{job.megabytes(with_gpu)}Mi"} | ({_GPU: "1"} if with_gpu else {})
    amounts = {"requests": {"cpu": "100m", "memory": "256Mi"}, "limits": limits}
    variables = {"REPRISE_JSON": "true", "REPRISE_AGENT_WAIT": "1m"}
    container = {
        "name": "drill",
        "image": image,
        "command": list(command),
        "env": [{"name": name, "value": value} for name, value in variables.items()],
        "resources": amounts,
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
    }
    user = {"runAsUser": _NOBODY, "runAsGroup": _NOBODY, "runAsNonRoot": True}
    return {
        "restartPolicy": "Never",
        "automountServiceAccountToken": False,
        "securityContext": user | {"seccompProfile": {"type": "RuntimeDefault"}},
        "containers": [container],
    }


def _name_of(each: Json) -> str:
    return str(each["metadata"]["name"])


def _taints(node: Json) -> list[Json]:
    return [t for t in node["spec"].get("taints", []) if t["effect"] != "PreferNoSchedule"]


def _trouble(node: Json) -> str:
    if node["spec"].get("unschedulable"):
        return "cordoned"
    if not any(
        c["type"] == "Ready" and c["status"] == "True" for c in node["status"]["conditions"]
    ):
        return "not ready"
    for key in (taint["key"] for taint in _taints(node)):
        if key.startswith(("node.kubernetes.io/", "ToBeDeleted", "karpenter.sh/disrupt")):
            return f"tainted with {key}"
    return ""


def _condition(pod: Json) -> str:
    """Why a container waits or has ended."""
    status = pod["status"]
    for container in (
        *status.get("initContainerStatuses", []),
        *status.get("containerStatuses", []),
    ):
        state = container["state"].get("waiting") or container["state"].get("terminated") or {}
        if state.get("reason") not in (None, "Completed"):
            return f"Kubernetes says {state['reason']}. {state.get('message', '')}".strip()
    return str(status.get("message", ""))

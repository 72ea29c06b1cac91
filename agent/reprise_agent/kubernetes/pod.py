"""What the agent reads of a pod."""

from typing import Any

from reprise_core.apiserver import names
from reprise_core.apiserver.objects import Object, Status, View


class Capabilities(View):
    add: tuple[str, ...] = ()


class Security(View):
    privileged: bool = False
    capabilities: Capabilities = Capabilities()
    seccomp_profile: dict[str, str] | None = None
    app_armor_profile: dict[str, str] | None = None
    se_linux_options: dict[str, str] | None = None


class VolumeMount(View):
    name: str
    mount_path: str
    read_only: bool = False


class ContainerSpec(View):
    name: str
    security_context: Security = Security()
    volume_mounts: tuple[VolumeMount, ...] = ()


class Volume(View):
    name: str
    empty_dir: dict[str, Any] | None = None


class Spec(View):
    containers: tuple[ContainerSpec, ...] = ()
    init_containers: tuple[ContainerSpec, ...] = ()
    volumes: tuple[Volume, ...] = ()
    security_context: Security = Security()
    restart_policy: str = "Always"
    termination_grace_period_seconds: int = 30
    host_users: bool = True
    hostPID: bool = False
    hostIPC: bool = False


class ContainerStatus(View):
    name: str
    containerID: str = ""
    imageID: str = ""


class PodStatus(Status):
    phase: str = ""
    container_statuses: tuple[ContainerStatus, ...] = ()


class Pod(Object):
    spec: Spec = Spec()
    status: PodStatus = PodStatus()

    @property
    def label(self) -> str:
        return f"{self.metadata.namespace}/{self.metadata.name}"

    @property
    def ended(self) -> bool:
        return self.status.phase in ("Succeeded", "Failed")

    def scratch_folders(self, container: ContainerSpec) -> list[str]:
        """Those that the container can write to, and that end with the pod."""
        empty = {volume.name for volume in self.spec.volumes if volume.empty_dir is not None}
        empty -= {names.PAYLOAD_VOLUME, names.RUN_VOLUME}
        mounts = container.volume_mounts
        folders = [m.mount_path for m in mounts if m.name in empty and not m.read_only]
        shared = self.spec.hostIPC or any(m.mount_path.rstrip("/") == "/dev/shm" for m in mounts)
        return folders if shared else [*folders, "/dev/shm"]

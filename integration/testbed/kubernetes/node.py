"""A node: containerd and a kubelet, with a network, processes, cgroups and clocks of its own.

All that is known of a node is in its folder, so any process can stop it or boot it again.
"""

import contextlib
import json
import os
import resource
import select
import signal
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from testbed import cgroups
from testbed.host import Host, entering, spawning_beside
from testbed.kubernetes.images import Image, pause
from testbed.kubernetes.tools import NETWORK_PLUGINS, SEARCH_PATH
from testbed.waiting import wait_until

GATEWAY = "10.200.0.1"
SHUTDOWN_SECONDS = 15
"""What ordinary pods get when the node shuts down, and then critical ones, as on GKE Spot."""

_CPU_WEIGHTS = {"cpu.shares": 8 * 1024, "cpu.weight": 8 * 100}
_CONTAINERD = "/run/containerd/containerd.sock"
_CTR = ("ctr", "--namespace=k8s.io")

# The kubelet writes these settings, which are the whole machine's, so it gets files instead.
_BOOT = """
echo {name} >/proc/sys/kernel/hostname
ip link set lo up
umount --recursive /sys
mount -t sysfs sysfs /sys
mount -t tmpfs -o mode=755 tmpfs /sys/fs/cgroup
{cgroup_mounts}
mount -t tmpfs -o mode=755 tmpfs /run
mount -t tmpfs tmpfs /dev/shm
mount --bind lib /var/lib
mount --bind log /var/log
mount --bind /dev/null /dev/kmsg
for name in vm/overcommit_memory vm/panic_on_oom kernel/panic kernel/panic_on_oops \\
        kernel/keys/root_maxkeys kernel/keys/root_maxbytes; do
    copy=$(mktemp /run/sysctl.XXXXXX)
    cat /proc/sys/$name >$copy
    mount --bind $copy /proc/sys/$name
done
mount --make-rshared /
mkdir -p /run/dbus /run/systemd/logind.conf.d
cp logind.conf /run/systemd/logind.conf.d/testbed.conf
touch booted
until ip link show eth0 >/dev/null 2>&1; do sleep 0.05; done
ip address add {address}/24 dev eth0
ip link set eth0 up
ip route add default via {gateway}
containerd --config=containerd.toml >>{logs}-containerd.log 2>&1 &
(
    dbus-daemon --system --fork --nopidfile --nosyslog
    /lib/systemd/systemd-logind &
    until dbus-send --system --print-reply --dest=org.freedesktop.DBus / \\
        org.freedesktop.DBus.GetNameOwner string:org.freedesktop.login1 >/dev/null 2>&1 &&
        test -S {containerd} && test -e ../api-ready; do sleep 0.1; done
    exec kubelet --config=kubelet.json --kubeconfig=../kubeconfig --node-ip={address} \\
        >>{logs}-kubelet.log 2>&1
) &
exec env --ignore-signal=CHLD sleep infinity
"""

_CONTAINERD_CONFIG = """
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{pause}"
restrict_oom_score_adj = true  # root may lack CAP_SYS_RESOURCE
cni = {{ bin_dir = "{plugins}", conf_dir = "{folder}" }}
"""

_LOGIND_CONFIG = f"""
[Login]
InhibitDelayMaxSec={2 * SHUTDOWN_SECONDS}
NAutoVTs=0
ReserveVT=0
RemoveIPC=no
"""


@dataclass(frozen=True)
class Node:
    number: int
    state: Path
    control: Host

    @property
    def name(self) -> str:
        return f"node{self.number}"

    @property
    def is_up(self) -> bool:
        return (self._folder / "pid").exists()

    @property
    def host(self) -> Host:
        """To run commands on the node, outside any pod."""
        pid = int((self._folder / "pid").read_text())
        spawn = spawning_beside(pid)
        return replace(self.control, name=self.name, pid=pid, cgroups=self._cgroups(), spawn=spawn)

    def boot(self) -> None:
        """With the disk that it had before. The kubelet registers a little later."""
        self._configure()
        (booted := self._folder / "booted").unlink(missing_ok=True)
        logs = self.state / "logs" / self.name
        address = f"10.200.0.1{self.number}"
        script = f"cd {self._folder}; PATH={SEARCH_PATH}" + _BOOT.format(
            name=self.name,
            address=address,
            gateway=GATEWAY,
            logs=logs,
            containerd=_CONTAINERD,
            cgroup_mounts="\n".join(map(_cgroup_mount, cgroups.hierarchies())),
        )
        offset = self.number * 86400
        command = [
            *cgroups.joining(self._cgroups()),
            *entering(self.control.pid),
            *cgroups.rooted_at(self._cgroups()),
            *("unshare", "--net", "--mount", "--pid", "--ipc", "--uts", "--time"),
            *(f"--monotonic={offset}", f"--boottime={offset}"),
            *("--fork", "--kill-child", "--mount-proc", "sh", "-ec", script),
        ]
        with logs.with_suffix(".log").open("a") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            starter = self.control.spawn(command, start_new_session=True, **streams)
        wait_until(lambda: booted.exists() or starter.poll() is not None, 60, self.name)
        if not booted.exists():
            raise RuntimeError(f"{self.name} did not boot:\n{Path(log.name).read_text()}")
        init = Path(f"/proc/{starter.pid}/task/{starter.pid}/children").read_text()
        (self._folder / "pid").write_text(init)
        link = f"{self.name}-{os.urandom(2).hex()}"  # The last one goes some time after its node.
        wiring = f"""
            link add {link} type veth peer name eth0 netns {Host.pid_of(starter)}
            link set {link} master br0 up
            route replace 10.244.{self.number}.0/24 via {address}
            neighbour flush dev br0
        """
        self.control.run(["ip", "-batch", "-"], input=wiring)
        wait_until(self.host.path(_CONTAINERD).exists, 60, f"containerd on {self.name}")

    def lose(self) -> None:
        """Cuts the power: no process of the node gets to say or do anything more."""
        host = self.host
        init = os.pidfd_open(host.pid)
        host.crash()
        signal.pidfd_send_signal(init, signal.SIGKILL)
        cgroups.thaw(f"{self.state.name}/{self.name}")
        select.select([init], [], [], 60)
        os.close(init)
        (self._folder / "pid").unlink()
        # A kubelet spends 3 s on each dead container's, and gives up its start after half a minute.
        # And under v2 no process can join one that has passed its controllers on.
        wait_until(lambda: cgroups.remove(f"{self.state.name}/{self.name}"), 60, "its cgroups")
        (self._folder / "cgroups").unlink()

    def announce_shutdown(self) -> None:
        """Tells the kubelet what logind does when the machine is asked to power off."""
        sent = ("/org/freedesktop/login1", "org.freedesktop.login1.Manager.PrepareForShutdown")
        self.host.run(["dbus-send", "--system", "--type=signal", *sent, "boolean:true"])

    def signal_container(self, container_id: str, number: signal.Signals) -> None:
        """Its first process only. `container_id` is as in a pod's status."""
        task = container_id.removeprefix("containerd://")
        self.host.run([*_CTR, "tasks", "kill", f"--signal={number.name}", task])

    def load(self, *images: Image) -> None:
        """A name that is in use moves to the new image."""
        for image in images:
            present = self.host.run([*_CTR, "content", "ls", "--quiet"]).stdout.split()
            pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL}
            command = [*_CTR, "images", "import", "-"]
            with self.host.popen(command, text=False, **pipes) as ctr:
                stream: Any = ctr.stdin
                with contextlib.suppress(BrokenPipeError):  # The status tells.
                    image.write(stream, present)
            if ctr.returncode:
                raise RuntimeError(f"{self.name} could not import {image.name}")

    @property
    def _folder(self) -> Path:
        return self.state / "kubernetes" / self.name

    def _cgroups(self) -> list[Path]:
        record = self._folder / "cgroups"  # Whoever attaches may be in other cgroups.
        if not record.exists():
            groups = cgroups.create(self.state.name, self.name, everywhere=True)
            # Or all of the cluster would get the time of one busy process beside it.
            for group in groups.values():
                for name, weight in _CPU_WEIGHTS.items():
                    if (group.parent / name).exists():
                        (group.parent / name).write_text(str(weight))
            record.write_text("\n".join(map(str, groups.values())))
        return [Path(line) for line in record.read_text().splitlines()]

    def _configure(self) -> None:
        for name in ("lib", "log"):
            (self._folder / name).mkdir(parents=True, exist_ok=True)
        addresses = {"type": "host-local", "subnet": f"10.244.{self.number}.0/24"}
        bridge = {"type": "bridge", "isDefaultGateway": True, "ipam": addresses}
        network = {"cniVersion": "1.0.0", "name": "pods", "plugins": [bridge]}
        kubelet = {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "containerRuntimeEndpoint": f"unix://{_CONTAINERD}",
            "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
            "authorization": {"mode": "AlwaysAllow"},
            "cgroupDriver": "cgroupfs",
            "failSwapOn": False,
            "oomScoreAdj": 0,
            "maxOpenFiles": resource.getrlimit(resource.RLIMIT_NOFILE)[1],
            "makeIPTablesUtilChains": False,
            "evictionHard": {"memory.available": "0%"},
            "imageGCHighThresholdPercent": 100,
            "resolvConf": "",
            "volumePluginDir": "/var/lib/kubelet/volumeplugins",
            "shutdownGracePeriod": f"{2 * SHUTDOWN_SECONDS}s",
            "shutdownGracePeriodCriticalPods": f"{SHUTDOWN_SECONDS}s",
        }
        (self._folder / "net.d").mkdir(exist_ok=True)
        files = {
            "net.d/pods.conflist": json.dumps(network),
            "kubelet.json": json.dumps(kubelet),
            "logind.conf": _LOGIND_CONFIG,
            "containerd.toml": _CONTAINERD_CONFIG.format(
                pause=pause().name, plugins=NETWORK_PLUGINS, folder=self._folder / "net.d"
            ),
        }
        for name, text in files.items():
            (self._folder / name).write_text(text)


def _cgroup_mount(hierarchy: cgroups.Hierarchy) -> str:
    kind = f"cgroup -o {','.join(hierarchy.controllers)}" if hierarchy.controllers else "cgroup2"
    return f"mkdir -p {hierarchy.mount}; mount -t {kind} cgroup {hierarchy.mount}"

"""The control plane: etcd, the API server, the controller manager and the scheduler."""

import json
import os
from pathlib import Path
from typing import Any

import urllib3

from reprise_core.apiserver.client import ApiServer
from reprise_proto.errors import RepriseError
from testbed import syscalls
from testbed.daemon import Daemon
from testbed.host import Host
from testbed.kubernetes.node import GATEWAY

_SERVICE = "10.96.0.1"
"""The Service "kubernetes". With that address on the bridge, nothing needs kube-proxy."""

_NETWORK = f"""
ip link add br0 address 02:00:00:00:00:01 type bridge
ip address add {GATEWAY}/24 dev br0
ip address add {_SERVICE}/32 dev br0
ip link set br0 up
echo 1 >/proc/sys/net/ipv4/ip_forward
openssl req -x509 -newkey rsa:2048 -noenc -days 30 -subj /CN=testbed \\
    -addext subjectAltName=IP:{GATEWAY},IP:{_SERVICE} -keyout tls.key -out tls.crt
"""

_ETCD = ("etcd", "--data-dir=/run/etcd", "--logger=zap", "--log-level=warn")
_API_SERVER = (
    *("kube-apiserver", "--etcd-servers=http://127.0.0.1:2379", "--secure-port=443"),
    *(f"--advertise-address={GATEWAY}", "--service-cluster-ip-range=10.96.0.0/24"),
    *("--tls-cert-file=tls.crt", "--tls-private-key-file=tls.key", "--token-auth-file=tokens"),
    *("--service-account-key-file=tls.key", "--service-account-signing-key-file=tls.key"),
    *("--service-account-issuer=testbed", "--authorization-mode=RBAC", "--allow-privileged"),
    *("--kubelet-preferred-address-types=InternalIP", "--enable-aggregator-routing"),
)
_CLIENT = ("--kubeconfig=kubeconfig", "--leader-elect=false", "--secure-port=0")
_SCHEDULER = ("kube-scheduler", *_CLIENT)
_CONTROLLER_MANAGER = (
    *("kube-controller-manager", *_CLIENT, "--flex-volume-plugin-dir=flex"),
    *("--root-ca-file=tls.crt", "--service-account-private-key-file=tls.key"),
)


class Administrator(ApiServer):
    """The product's client, with every right, for callers outside the cluster's network."""

    def __init__(self, host: Host, folder: Path, token: str = "") -> None:
        """With a `token`, it has that one's rights instead."""
        token = token or (folder / "tokens").read_text().partition(",")[0]
        super().__init__(f"https://{GATEWAY}", folder / "tls.crt", lambda: token, 60)
        self._pid = host.pid

    def _send(self, *args: Any, **options: Any) -> urllib3.BaseHTTPResponse:
        with syscalls.sockets_beside(self._pid):
            return super()._send(*args, **options)

    def text(self, path: str, **query: str) -> str:
        return self._send("GET", path, query, None, urllib3.Timeout(60)).data.decode()


def start_api_server(host: Host, folder: Path, logs: Path) -> Daemon:
    """Returns before it answers."""
    folder.mkdir(0o700)
    host.run(["sh", "-ec", _NETWORK], cwd=folder)
    token = os.urandom(16).hex()
    (folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
    server = {"server": f"https://{GATEWAY}", "certificate-authority": f"{folder}/tls.crt"}
    kubeconfig = {
        "clusters": [{"name": "testbed", "cluster": server}],
        "users": [{"name": "admin", "user": {"token": token}}],
        "contexts": [{"name": "testbed", "context": {"cluster": "testbed", "user": "admin"}}],
        "current-context": "testbed",
    }
    (folder / "kubeconfig").write_text(json.dumps(kubeconfig))
    (folder / "kubeconfig").chmod(0o600)
    _start(host, _ETCD, folder, logs)
    return _start(host, _API_SERVER, folder, logs)


def start_controllers(host: Host, folder: Path, logs: Path, api_server: Daemon) -> None:
    api_server.wait_ready()
    (folder / "api-ready").touch()
    for command in (_CONTROLLER_MANAGER, _SCHEDULER):
        _start(host, command, folder, logs)


def _start(host: Host, command: tuple[str, ...], folder: Path, logs: Path) -> Daemon:
    api = Administrator(host, folder)

    def answers() -> bool:
        try:
            return api.text("/readyz") == "ok"
        except RepriseError:
            return False

    daemon = Daemon(
        lambda log: host.popen(command, cwd=folder, stdout=log, stderr=log),
        answers,
        logs / f"{command[0]}.log",
    )
    daemon.start(wait=False)
    return daemon

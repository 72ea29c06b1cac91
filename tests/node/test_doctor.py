"""`reprise doctor`, on this node and on imitations of others' /proc and /sys."""

import json
import os
import socket

import pytest
import typer
from typer.testing import CliRunner

from reprise_agent.criu.install import locate
from reprise_agent.criu.program import Criu
from reprise_agent.doctor.checks import CHECKS
from reprise_agent.doctor.node import CheckedNode
from reprise_cli.doctor import doctor
from reprise_core.settings import Settings

NVIDIA = "proc/driver/nvidia/version"
NVRM = "NVRM version: NVIDIA UNIX x86_64 Kernel Module  {}  Thu\nGCC version:  gcc version 12.2.0"
NO_USER_NAMESPACES = {"proc/self/ns/user": "", "proc/sys/user/max_user_namespaces": "0"}


@pytest.mark.parametrize(
    ("check", "files", "status", "found"),
    [
        ("kernel", {"proc/sys/kernel/osrelease": "4.18.0-553.el8"}, "warn", "4.18"),
        ("kernel", {"proc/sys/kernel/osrelease": "5.14.0-427.el9"}, "ok", "5.14"),
        ("checkpoint-restore", {}, "fail", "not in"),
        ("time-namespaces", {}, "warn", "clock"),
        ("user-namespaces", NO_USER_NAMESPACES, "fail", "max_user_namespaces"),
        ("yama", {"proc/sys/kernel/yama/ptrace_scope": "3"}, "fail", "is 3"),
        ("io-uring", {}, "warn", "rootless"),
        ("io-uring", {"proc/sys/kernel/io_uring_disabled": "2"}, "ok", "off"),
        ("cgroups", {"proc/self/mounts": "none /a cgroup2 rw"}, "ok", "v2"),
        ("cgroups", {"proc/self/mounts": "x /a cgroup rw\nx /b cgroup2 rw"}, "ok", "hybrid"),
        ("selinux", {"sys/fs/selinux/enforce": "1"}, "warn", "enforcing"),
        ("gpu-driver", {}, "ok", "no NVIDIA"),
        ("gpu-driver", {NVIDIA: NVRM.format("550.54.15")}, "fail", "570"),
        ("gpu-driver", {NVIDIA: NVRM.format("570.86.10")}, "warn", "570.86.10"),
        ("gpu-driver", {NVIDIA: NVRM.format("580.65.06")}, "ok", "580.65.06"),
        ("privileges", {}, "warn", "rootless"),
    ],
)
def test_what_a_rootless_user_is_told(tmp_path, check, files, status, found):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    finding = CHECKS[check](CheckedNode(Settings(), is_root=False, root=tmp_path))
    assert finding.status == status
    assert found in finding.found
    assert bool(finding.cure) == (status != "ok")


def test_a_user_of_a_site_agent_needs_only_the_agent(tmp_path, monkeypatch):
    runtime = tmp_path / ("long" * 30)
    runtime.mkdir()
    settings = Settings(site=tmp_path / "reprise.toml", runtime_dir=runtime)
    node = CheckedNode(settings, is_root=False, root=tmp_path)
    assert CHECKS["privileges"](node).status == "fail"
    monkeypatch.chdir(runtime)  # A socket's address must be short.
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as door:
        door.bind("door")
        door.listen()
        for check in ("criu", "user-namespaces", "privileges"):
            assert CHECKS[check](node).status != "fail"
    assert "Connection refused" in CHECKS["privileges"](node).found


@pytest.mark.parametrize(
    ("mode", "owner", "found"),
    [
        (0o755, 0, None),
        (0o750, 0, "closed"),
        (0o775, 0, "not only root"),
        (0o755, 65534, "not only root"),
    ],
)
def test_a_sites_criu_is_open_to_all_and_roots_alone(open_folder, monkeypatch, mode, owner, found):
    program = open_folder / "criu"
    program.touch()
    program.chmod(0o755)
    open_folder.chmod(mode)
    os.chown(open_folder, owner, -1)
    monkeypatch.setattr(locate, "system_criu", lambda: Criu((str(program),), program, (9, 0)))
    finding = CHECKS["criu"](CheckedNode(Settings(site=open_folder / "reprise.toml"), is_root=True))
    assert finding.status == ("fail" if found else "ok")
    assert not found or found in finding.found


def test_the_store_is_tried_but_not_made(tmp_path):
    assert CHECKS["store"](CheckedNode(Settings(store=tmp_path / "a/b"), True)).status == "ok"
    assert list(tmp_path.iterdir()) == []
    (tmp_path / "a").touch()
    assert CHECKS["store"](CheckedNode(Settings(store=tmp_path / "a/b"), True)).status == "fail"


def test_a_node_without_criu_exits_1_with_the_cure(tmp_path):
    app = typer.Typer()
    app.command()(doctor)
    plain = CliRunner().invoke(app, ["--store", str(tmp_path)])
    assert plain.exit_code == 1
    assert "reprise setup" in plain.stdout
    report = json.loads(CliRunner().invoke(app, ["--store", str(tmp_path), "--json"]).stdout)
    assert report["ok"] is False
    assert [check["name"] for check in report["checks"]] == list(CHECKS)

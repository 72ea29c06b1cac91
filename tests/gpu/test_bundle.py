"""`make gpu-check` on a host with no network, from what `make gpu-bundle` built."""

import contextlib
import json
import os
import shutil
import tarfile
from pathlib import Path

import pytest

from testbed import Site
from tests.gpu.standin import GpuNode

pytestmark = [pytest.mark.gpu, pytest.mark.slow, pytest.mark.timeout(1600)]

MACHINE = Path(os.environ.get("TESTBED_TOOLS", "/opt/reprise-test"), "gpu-machine")
NO_CAPABILITIES = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"]


@pytest.fixture
def machine():
    with Site() as site:
        host = site.add_host("a")
        host.run(["mount", "-t", "tmpfs", "no-criu", "/opt/reprise"])
        with contextlib.closing(GpuNode(host.pid, 4)) as node:
            yield host, node


@pytest.fixture
def gpu_check(machine, new_desk, standin, pytestconfig):
    """Runs it, and gives its report."""

    def run(user, arguments, prefix=()):
        desk = new_desk(machine[0], user)
        for name in ("benchmarks/gpu.mk", "build/gpu-bundle.pyz"):
            shutil.copyfile(pytestconfig.rootpath / name, desk.write(Path(name).name))
        assert (desk.folder / "gpu-bundle.pyz").stat().st_size < 60 << 20
        env = {"PATH": f"{MACHINE}/bin:/usr/bin:/bin", "LD_LIBRARY_PATH": str(standin.folder)}
        env |= {"PYTHONPATH": str(standin.folder), "GPU_CHECK_BACKEND": "torch_backend"}
        make = ["make", "--silent", "--file=gpu.mk", "gpu-check", "GPU_BUNDLE=gpu-bundle.pyz"]
        argv = [*prefix, *make, f"ARGS=--scratch=. {arguments}"]
        done = desk.run(argv, env=env, check=False, timeout=1500)
        print(done.stdout, done.stderr)
        assert not [*desk.folder.glob("reprise-gpu-check-*")]
        with tarfile.open(desk.folder / "build/gpu-check/logs.tar.gz") as logs:
            assert "logs/round-trip/out" in logs.getnames()
        report = json.loads(desk.read("build/gpu-check/report.json"))
        assert (done.returncode == 0) == (named(report, "passed") == [*report])
        return report

    return run


def named(report, status):
    return [name for name, check in report.items() if check["status"] == status]


def test_every_check_passes_as_root(gpu_check):
    report = gpu_check("root", "--gigabytes 0.1 --cuts 3 --seconds 1400")
    assert named(report, "passed") == [
        *("machine", "traces", "reservations", "killed-caller", "failed-start", "starting"),
        *("busy-threads", "move"),
        *("driver", "round-trip", "gate", "criu", "shared-gpu", "ddp-1", "ddp-2", "pipeline-4"),
        *("training", "workers", "monitor", "site", "threads", "reprise-0.1GB", "plain-0.1GB"),
    ]
    needing_cuda = ["preemption", "fsdp-2", "compiled", "expandable", "transformers", "jax", "cupy"]
    assert named(report, "could not run") == needing_cuda
    assert report["failed-start"]["found"]["the lock killed it"]
    assert {"gpu-checkpoint", "dump"} <= report["reprise-0.1GB"]["found"]["stop"].keys()
    assert {"gpu-checkpoint", "dump"} <= report["plain-0.1GB"]["found"]["stop"].keys()
    assert "gpu-restore" in report["reprise-0.1GB"]["found"]["restore"]


def test_speeds_and_custom_storage(gpu_check, machine):
    machine[1].configure(driver="615.71.09")
    report = gpu_check("root", "--only round-trip custom-storage threads times --gigabytes 0.1")
    assert named(report, "passed") == [*report]
    assert [call.name for call in machine[1].calls()].count("complete") == 4
    assert {"GB/s on 1", "GB/s on 2"} <= report["threads"]["found"].keys()
    assert report["plain-0.1GB"]["found"]["Reprise's restore, to this"] > 0


def test_an_ordinary_user_is_told_what_could_not_run(gpu_check):
    report = gpu_check("alice", "--only round-trip training times --gigabytes 0.01 1")
    assert named(report, "could not run") == ["plain-0.01GB", "reprise-1GB", "plain-1GB"]
    assert named(report, "failed") == []
    assert "needs root" in report["plain-0.01GB"]["reason"]
    assert "free GPU memory" in report["reprise-1GB"]["reason"]


def test_without_capabilities_the_round_trip_still_runs(gpu_check):
    report = gpu_check("root", "--only driver round-trip gate training --cuts 1", NO_CAPABILITIES)
    assert named(report, "could not run") == ["criu", "training"]
    assert named(report, "failed") == []


def test_one_failure_does_not_stop_the_other_checks(gpu_check, machine):
    machine[1].fault("checkpoint", "error", 801, once=True)
    report = gpu_check("root", "--only driver round-trip")
    assert named(report, "failed") == ["driver"]
    assert "returned 801" in report["driver"]["reason"]
    assert report["round-trip"]["status"] == "passed"

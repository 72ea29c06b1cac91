"""The device map and the compatibility rules, as functions of values."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reprise_agent.gpu import allocation
from reprise_agent.gpu.inventory import Device, Inventory
from reprise_agent.gpu.rules import RULES, Offer, gpu_misfits, gpu_warnings, stranded_by
from reprise_proto.v1.gpu_pb2 import GpuState

pytestmark = pytest.mark.gpu

DRIVER = "580.95.05"


def devices(node, count, model="H100", free=80, mig=False):
    return [
        Device(f"GPU-{node}{minor}", model, minor, 80, free, mig, {}, frozenset())
        for minor in range(count)
    ]


def state_of(gpus, visible, driver=DRIVER):
    used = {allocation.allocated(gpus, visible)[0].uuid: 50}
    described = allocation.describe_gpus(gpus, used, visible)
    return GpuState(driver_version=driver, gpus=described, cuda_pids=[2], visible_devices=visible)


@pytest.mark.parametrize(
    ("visible", "minors"),
    [
        (None, [0, 1, 2]),
        ("2, 0", [2, 0]),
        ("GPU-a1", [1]),
        ("0,-1,1", [0]),
        ("1,7,0", [1]),
        ("1,1", [1]),
        ("GPU-a", []),
        ("", []),
        ("NoDevFiles", []),
    ],
)
def test_reading_cuda_visible_devices(visible, minors):
    assert [gpu.minor for gpu in allocation.allocated(devices("a", 3), visible)] == minors


@given(st.data(), st.integers(1, 8), st.integers(0, 3), st.sampled_from("ab"))
def test_the_map_is_complete_and_keeps_the_job_within_its_allocation(data, count, spare, node):
    old, new = devices("a", count), devices(node, count + spare)
    size = data.draw(st.integers(1, count))
    had = data.draw(st.permutations(old))[:size]
    given = data.draw(st.permutations(new))[:size]
    state = state_of(old, ",".join(str(gpu.minor) for gpu in had))
    moves = allocation.device_map(state, new, given)
    assert moves == {} or any(before != after for before, after in moves.items())
    moves = moves or {gpu.uuid: gpu.uuid for gpu in old}
    assert moves.keys() == {gpu.uuid for gpu in old}
    assert len({*moves.values()} & {gpu.uuid for gpu in new}) == count
    assert [moves[gpu.uuid] for gpu in had] == [gpu.uuid for gpu in given]


@pytest.mark.parametrize(
    ("driver", "here", "visible", "broken"),
    [
        (DRIVER, devices("b", 4), "3,1", []),
        (DRIVER, devices("b", 8), None, []),
        ("580.105.08", devices("b", 4), "0,1", ["gpu-driver"]),
        (DRIVER, devices("b", 4), "0", ["gpu-count"]),
        (DRIVER, devices("b", 2), "0,1", ["gpu-reach"]),
        (DRIVER, devices("b", 4, free=49), "0,1", ["gpu-memory"]),
        (DRIVER, devices("b", 4, mig=True), "0,1", ["gpu-mig"] * 2),
        ("", [], None, ["gpu-driver", "gpu-count"]),
        (
            "570.86.10",
            devices("b", 4, model="L4", free=24),
            "0,1",
            ["gpu-driver", "gpu-model", "gpu-model", "gpu-memory", "gpu-move"],
        ),
    ],
)
def test_every_difference_is_listed(driver, here, visible, broken):
    misfits = gpu_misfits(state_of(devices("a", 4), "0,1"), Offer(Inventory(driver, here), visible))
    assert [misfit.rule for misfit in misfits] == broken


@pytest.mark.parametrize(
    ("had", "given", "warning"),
    [
        ("0", "0", None),
        ("0,1", "1,0", None),
        ("0", None, None),
        ("", None, None),
        ("0", "GPU-b0", None),
        ("0", "1", "not this job's"),
        ("0,1", "1,2", "not this job's"),
        ("", "0,1,2", "not this job's"),
        ("GPU-a0", "GPU-b0", "will not find"),
    ],
)
def test_the_user_is_warned_if_a_later_process_would_miss_the_allocation(had, given, warning):
    state = state_of(devices("a", 4), had or "0")
    state.visible_devices = had
    warnings = gpu_warnings(state, Offer(Inventory(DRIVER, devices("b", 4)), given))
    assert [warning in text for text in warnings] == ([True] if warning else [])


def test_a_driver_upgrade_strands_only_cuda_checkpoints():
    state = state_of(devices("a", 1), "0")
    assert stranded_by(state, DRIVER) == stranded_by(GpuState(leftovers=True), "590.44.01") == []
    (misfit,) = stranded_by(state, "590.44.01")
    assert DRIVER in misfit.difference


def test_every_rule_is_documented(pytestconfig):
    page = (pytestconfig.rootpath / "docs/gpus.md").read_text()
    assert [rule.name for rule in RULES if f"`{rule.name}`" not in page] == []

import json
import subprocess

import pytest

from reprise_advisor.calibration import calibrate
from reprise_core.settings import Settings
from reprise_proto.errors import RepriseError
from tests.desk import REPRISE, stages

EXAMPLE = {
    "model_size": "140GB",
    "optimizer_multiplier": "7",
    "nodes": "8",
    "bandwidth": "5GB/s",
    "contention": "0.7",
    "drain": "10s",
    "barrier": "5s",
    "cleanup": "10s",
}


def grace(settings=None, **changes):
    return calibrate(EXAMPLE | changes, Settings(**(settings or {})), None).terms.grace


def test_the_formulas_own_example():
    flags = [f"--{flag.replace('_', '-')}={value}" for flag, value in EXAMPLE.items()]
    command = [REPRISE, "calibrate", *flags]
    assert json.loads(subprocess.check_output([*command, "--json"]))["grace_seconds"] == 65
    pasted = ["terminationGracePeriodSeconds: 65", "KillWait=65", "GraceTime=65", "OverTimeLimit=2"]
    shown = subprocess.check_output(command, text=True)
    assert [line for line in (*pasted, "--signal=B:USR1@65") if line not in shown] == []


def test_the_other_ways_to_give_its_terms():
    assert grace(model_size=None, parameters="70B") == 65
    assert grace(model_size="140GiB") == 68
    assert grace({"store_bandwidth": "20GB/s"}) == 105
    assert grace({"store_bandwidth": "20GB/s"}, bandwidth=None) == 105
    assert grace({"store_bandwidth": "1TB/s"}) == 65
    assert grace(optimizer_multiplier="0", drain="0") == 20


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"contention": "70"}, "--contention cannot be '70'"),
        ({"contention": "0"}, "--contention"),
        ({"contention": "nan"}, "--contention"),
        ({"contention": "0,7"}, "expected a number"),
        ({"nodes": "2.5"}, "--nodes"),
        ({"nodes": "0"}, "--nodes"),
        ({"optimizer_multiplier": "-1"}, "--optimizer-multiplier"),
        ({"bandwidth": "0"}, "--bandwidth"),
        ({"bandwidth": "5Gb/s"}, "bits or bytes"),
        ({"bandwidth": "5B/s"}, "Check the units"),
        ({"bandwidth": "5"}, "as in 5GB/s"),
        ({"model_size": "140"}, "as in 140GB"),
        ({"model_size": None, "parameters": "70"}, "as in 70B"),
        ({"bandwidth": None}, "--store"),
        ({"model_size": None}, "not given"),
        ({"parameters": "70B"}, "more than once"),
        ({"model_size": None, "parameters": "70GB"}, "such as 70B"),
    ],
)
def test_bad_terms_are_refused(changes, said):
    with pytest.raises(RepriseError, match=said):
        grace(**changes)


def test_a_store_is_measured_and_left_empty(tmp_path):
    found = calibrate({"model_size": "1GB"}, Settings(store=str(tmp_path)), str(tmp_path))
    assert (found.origins["bandwidth"], found.origins["contention"]) == ("measured", "measured")
    assert found.terms.bandwidth > 1e5
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []


def test_a_jobs_real_size_is_used_while_it_runs_and_after(desk):
    def calibrated():
        return desk.json("calibrate", desk.name, "--bandwidth", "1MB/s", "--contention", "1")

    running = desk.start(stages(1, 60)).wait_for("stage 0")
    assert 60 < calibrated()["write_seconds"] < 90
    running.evict()
    assert calibrated()["checkpoint_bytes"] == desk.show()["checkpoints"][0]["logical_bytes"]
    assert "no job" in desk.refused("calibrate", "nobody")

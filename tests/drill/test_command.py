import json
from xml.etree import ElementTree

from tests.desk import OBSTACLE, PYTHON


def test_the_built_in_job_passes_and_leaves_nothing(any_desk):
    result = any_desk.json("drill", "--store", "store", "--junit", "report.xml")
    assert list(result) == ["verdict", "why", "checkpoint", "restore"]
    assert result["verdict"] == "passed"
    (case,) = ElementTree.parse(any_desk.folder / "report.xml").iter("testcase")
    assert [child.tag for child in case] == ["system-out"]
    assert result["checkpoint"]["logical_bytes"] > 64 << 20
    assert "dump" in result["checkpoint"]["phases"]
    assert "restore" in result["restore"]["phases"]
    assert any_desk.json("ls", "--store", "store")["jobs"] == []


def verdict(desk, code):
    result = desk.reprise("drill", "--json", "--", PYTHON, "-c", code, check=False)
    assert result.returncode == 1
    return json.loads(result.stdout)


def test_a_command_that_cannot_be_saved_fails(desk):
    result = verdict(desk, f"import time; {OBSTACLE}; time.sleep(8)")
    assert result["verdict"] == "failed"
    assert "message queue" in result["why"]


def test_a_command_whose_output_varies_proves_nothing(desk):
    result = verdict(desk, "import os, time; time.sleep(3); print(os.urandom(8))")
    assert result["verdict"] == "inconclusive"

"""The units in integration/systemd. No systemd runs here, so its part is played by hand."""

import configparser
import shlex
import subprocess
from pathlib import Path
from xml.etree import ElementTree

from tests.desk import REPRISE

UNITS = Path(__file__).parents[2] / "integration/systemd"
INSTALLED = "/usr/local/bin/reprise"
_VERIFY = f"""
mount -t tmpfs tmpfs {Path(INSTALLED).parent}; ln -s "$1" {INSTALLED}
SYSTEMD_UNIT_PATH="$2:" exec systemd-analyze verify --recursive-errors=no \\
    reprise-agent.service reprise-drill@root.service reprise-drill@root.timer 2>&1
"""


def complaints(folder):
    """It only warns of a key that it does not know."""
    argv = ["unshare", "--mount", "--net", "sh", "-ec", _VERIFY, "sh", REPRISE, folder]
    result = subprocess.run(argv, stdout=subprocess.PIPE, text=True)
    return result.stdout or result.returncode


def test_systemd_finds_no_fault_with_the_units_and_would_find_one(tmp_path):
    assert not complaints(UNITS)
    for unit in UNITS.iterdir():
        (tmp_path / unit.name).write_text(unit.read_text().replace("=daily", "=dayly"))
    assert "dayly" in complaints(tmp_path)


def test_the_units_command_does_the_drill_that_a_variable_chooses(desk):
    unit = configparser.ConfigParser(interpolation=None)
    unit.read(UNITS / "reprise-drill@.service")

    def value(key):
        return unit["Service"][key].replace("%S", str(desk.folder)).replace("%i", desk.user)

    program, *words = shlex.split(value("ExecStart"))
    assert program == INSTALLED
    desk.run(["mkdir", "-p", value("StateDirectory")])
    variables = {"REPRISE_ALL_STORED": "true", "REPRISE_STORE": str(desk.folder / "empty")}
    assert desk.reprise(*words, env=variables, check=False).returncode == 1
    report = ElementTree.parse(desk.folder / value("StateDirectory") / "junit.xml")
    assert report.find(".//error").get("message") == "No job has a checkpoint."

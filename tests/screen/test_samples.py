"""Real exports, against a plain reading of each that shares no code with the product.

They are public test data of NordicHPC/sonar, facebookresearch/gcm and mila-iqia/SARC. They are not
copied into this repository, so these tests skip where the folder is absent.
"""

import datetime
import json
import os
import re
from pathlib import Path

import pytest

SAMPLES = Path(os.environ.get("SACCT_SAMPLES") or Path(__file__).parents[3] / "shared/data/sacct")
FOX = (
    "JobID,JobIDRaw,User,Account,State,Start,End,AveCPU,AveDiskRead,AveDiskWrite,AveRSS,AveVMSize,"
    "ElapsedRaw,ExitCode,Layout,MaxRSS,MaxVMSize,MinCPU,ReqCPUS,ReqMem,ReqNodes,Reservation,Submit,"
    "Suspended,SystemCPU,TimelimitRaw,UserCPU,NodeList,Partition,AllocTRES,Priority,JobName"
)

pytestmark = pytest.mark.skipif(
    not SAMPLES.is_dir(), reason=f"the real exports are not at {SAMPLES}; set SACCT_SAMPLES"
)


def plainly(text, delimiter):
    """The number of rows, and (state, seconds, nodes, GPUs) of each allocation."""
    header, body = text.split("\n", 1)
    names = header.split(delimiter)
    rows, held = [], ""
    for line in body.splitlines():
        held += line
        if held.count(delimiter) == len(names) - 1:
            rows.append(dict(zip(names, held.split(delimiter), strict=True)))
            held = ""
    runs = []
    for row in {(r["JobID"], r["Start"]): r for r in rows if "." not in r["JobID"]}.values():
        tres = dict(pair.split("=") for pair in row["AllocTRES"].split(","))
        start, end = (datetime.datetime.fromisoformat(row[key]) for key in ("Start", "End"))
        runs.append(
            (
                row["State"],
                (end - start).total_seconds(),
                int(tres["node"]),
                int(tres.get("gres/gpu", 0)),
            )
        )
    return len(rows), runs


def assert_matches(found, runs):
    timeouts = [run for run in runs if run[0] == "TIMEOUT"]
    assert (found["allocations"], found["timeouts"]) == (len(runs), len(timeouts))
    for prefix, chosen in (("", runs), ("timeout_", timeouts)):
        for unit, index in (("node_hours", 2), ("gpu_hours", 3)):
            hours = sum(run[1] * run[index] for run in chosen) / 3600
            assert found[prefix + unit] == pytest.approx(hours, abs=1e-5)
    assert found["rows"]["unreadable"] == 0


@pytest.mark.parametrize(
    "name", ["fox-headerless", "gcm-all-fields", "gcm-invalid-utf8", "gcm-multiline"]
)
def test_text(laptop, name):
    path = SAMPLES / f"{name}.txt"
    text, flags = path.read_text(errors="replace"), ()
    if name == "fox-headerless":
        text, flags = FOX.replace(",", "|") + "\n" + text, ("--format", FOX)
    count, runs = plainly(text, re.search(r"\|#?", text)[0])
    found = laptop.screen(path, *flags)
    assert_matches(found, runs)
    assert found["rows"]["read"] == count
    assert laptop.run("screen", path, *flags, "--html", laptop.folder / "page.html").stdout


def test_the_published_figures(laptop):
    found = laptop.screen(SAMPLES / "fox-headerless.txt", "--format", FOX)
    keys = ("allocations", "timeouts", "timeout_node_hours", "timeout_gpu_hours")
    assert [round(found[key], 3) for key in keys] == [29, 2, 0.148, 0.057]


@pytest.mark.parametrize("version", ["21.8.8", "22.5.9", "23.2.6", "23.11.5"])
def test_json(laptop, version):
    path = SAMPLES / f"sarc-slurm-{version}.json"
    (job,) = json.loads(path.read_text())["jobs"]
    gpus = next(tres["count"] for tres in job["tres"]["allocated"] if tres["name"] == "gpu")
    assert_matches(
        laptop.screen(path), [("", job["time"]["elapsed"], job["allocation_nodes"], gpus)]
    )

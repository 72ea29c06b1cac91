"""Input that is damaged, ambiguous or incomplete: nothing is guessed or dropped in silence."""

import gzip
import re
import subprocess
import sys

import pytest

from tests.screen.centre import COLUMNS, DAY, HOUR, JANUARY, Run, export
from tests.screen.test_forms import FORMS, PLAIN, ROWS, WIDTHS, fixed, spreadsheet


def without(*columns):
    return export(ROWS, [column for column in COLUMNS if column not in columns])


def test_every_bad_line_is_counted_and_named(laptop):
    lines = PLAIN.splitlines()
    lines[2:2] = [
        "1234599|user1|acct1",
        lines[1].replace("TIMEOUT", "EXPLODED"),
        "sacct: error: lost",
    ]
    result = laptop.run("screen", laptop.file("\n".join(lines)))
    assert "5 allocations, 2 steps, 2 never started, 0 seen twice, 2 unreadable" in " ".join(
        result.stdout.split()
    )
    for expected in (
        'line 3: "1234599|user1|acct1"',
        'line 4: "EXPLODED"',
        'line 5: "sacct: error',
    ):
        assert expected in result.stderr


@pytest.mark.parametrize(
    ("missing", "lost"),
    [
        (["AllocTRES"], {"timeout_gpu_hours"}),
        (["AllocTRES", "NNodes"], {"timeout_gpu_hours", "timeout_node_hours"}),
        (["JobName"], {"candidates", "applications", "resubmissions", "floods"}),
        (["User"], {"users", "resubmissions"}),
        (["Submit", "Eligible"], {"resubmissions"}),
        (["QOS", "Partition"], {"long_qos", "partitions"}),
        (
            ["Elapsed", "Start"],
            {"timeout_gpu_hours", "timeout_node_hours", "resubmissions", "floods"},
        ),
        (["JobID"], set()),
    ],
)
def test_a_missing_column_disables_only_what_needs_it(laptop, missing, lost):
    found = laptop.screen(without(*missing))
    results = {
        *("timeout_gpu_hours", "timeout_node_hours", "candidates", "applications", "users"),
        *("partitions", "resubmissions", "floods", "long_qos"),
    }
    assert {key for key in results if found[key] is None} == lost
    assert (found["allocations"], found["timeouts"]) == (5, 2)
    assert "sacct --allusers" in found["notes"][-1]


@pytest.mark.parametrize("missing", ["Elapsed", "End", "Start", "NNodes"])
def test_other_columns_stand_in(laptop, missing):
    found = laptop.screen(without(missing))
    assert found["timeout_node_hours"] == laptop.screen(PLAIN)["timeout_node_hours"]
    assert found["resubmissions"]["resubmitted"] == 2


@pytest.mark.parametrize("column", ["JobID", "State", "JobName", "Elapsed"])
def test_any_three_columns_give_a_report(laptop, column):
    columns = list(dict.fromkeys([column, "User", "Partition"]))
    page = laptop.folder / "page.html"
    assert laptop.run("screen", laptop.file(export(ROWS, columns)), "--html", page).stdout


@pytest.mark.parametrize(
    ("columns", "cells", "nodes", "gpus"),
    [
        ("AllocTRES", "gres/gpu:a=1,gres/gpu:b=2,gres/gpuutil=90,node=2", 2, 3),
        ("NodeList|AllocGRES", "n[01-03,7],g1,r[1-2]x[1-2]|gpu:v100:2", 9, 2),
        ("NNodes|ReqTRES", "1.50K|gres/gpu=8", 1536, 8),
    ],
)
def test_nodes_and_gpus(laptop, columns, cells, nodes, gpus):
    found = laptop.screen(f"JobID|State|ElapsedRaw|{columns}\n7|TIMEOUT|3600|{cells}\n")
    assert (found["timeout_node_hours"], found["timeout_gpu_hours"]) == (nodes, gpus)


def test_what_counts_as_an_allocation(laptop):
    old = Run("11", "CANCELLED by 5", elapsed=0).cells() | {"AllocTRES": ""}
    reused = [Run("12"), Run("12", submit=JANUARY + 80 * DAY, user="other")]
    components = [Run("13+0"), Run("13+1"), Run("13+1").step("0", "a.out")]
    found = laptop.screen(
        [old, Run("14", elapsed=0), *reused, *components, Run("15_[1-9]", "PENDING", wait=None)]
    )
    assert [found["rows"][kind] for kind in ("allocations", "steps", "never_started")] == [5, 1, 2]
    twins = [Run("12").cells() | {"Cluster": name} for name in "ab"]
    assert laptop.screen(export(twins, ("Cluster", *COLUMNS)))["allocations"] == 2


def test_a_cut_off_cell_is_not_taken_for_no_gpus(laptop):
    found = laptop.screen(fixed(widths=WIDTHS | {"AllocTRES": 10}))
    assert found["timeout_gpu_hours"] is None
    assert found["timeout_node_hours"] > 50
    assert "cut off by a fixed width" in found["notes"][0]


def test_rounded_ids_are_not_taken_for_steps_or_repeats(laptop):
    found = laptop.screen(export([Run("1.23E+06", "TIMEOUT")] * 3))
    assert found["timeouts"] == 3
    assert "JobID was rounded" in found["notes"][0]


def test_a_duration_of_two_parts_is_not_guessed(laptop):
    found = laptop.screen("JobID|State|Elapsed|NNodes\n7|TIMEOUT|10:30|1\n8|TIMEOUT|01:00:00|1\n")
    assert (found["timeouts"], found["timeout_node_hours"]) == (2, 1)
    assert 'hours or minutes (line 2: "10:30")' in found["notes"][0]


def test_dates_that_could_be_either_way_round(laptop):
    def day_first(run):
        return laptop.file(re.sub(r"(....)-(..)-(..)T", r"\3/\2/\1 ", export([run])))

    unsure = day_first(Run("7", submit=JANUARY + DAY))
    assert re.search(
        r'line 2: "02/01/2025 00:00:00".*--dates', laptop.refusal("screen", unsure), re.S
    )
    assert laptop.screen(unsure, "--dates", "mdy")["window"]["start"].startswith("2025-02-01")
    overnight = day_first(Run("7", submit=JANUARY + DAY, elapsed=30 * HOUR))
    assert laptop.screen(overnight)["window"]["start"].startswith("2025-01-02")
    assert "disagrees" in laptop.refusal(
        "screen", laptop.file(FORMS["dates %d/%m/%y %H:%M"]), "--dates", "mdy"
    )


def test_dates_without_a_time_of_day_give_no_hours_or_waits(laptop):
    found = laptop.screen(
        spreadsheet(**dict.fromkeys(("Submit", "Eligible", "Start", "End"), lambda cell: cell[:10]))
    )
    assert found["timeout_node_hours"] == laptop.screen(PLAIN)["timeout_node_hours"]
    assert found["resubmissions"] is None


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        ("", (), "no jobs"),
        (export([]), (), "no jobs"),
        ('{"jobs": [], "errors": []}', (), "no jobs"),
        (export(ROWS, header=False), (), "--format"),
        (
            export(ROWS, header=False),
            ("--format", "JobID,State"),
            "names 2 columns, but most lines",
        ),
        (export(ROWS, header=False), ("--format", ",".join(COLUMNS[::-1])), "most of"),
        (bytes(range(256)) * 9, (), "no line that names"),
        (gzip.compress(PLAIN.encode())[:-30], (), "cut short"),
        (FORMS["JSON of 21.08"][:-50], (), "not whole JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) and 0 < len(value) < 20 else "",
)
def test_refusals(laptop, content, flags, message):
    assert message in laptop.refusal("screen", laptop.file(content), *flags)


def test_an_export_is_never_overwritten(laptop):
    path = laptop.file(PLAIN)
    assert "already uses" in laptop.refusal("screen", path, "--html", path)
    assert path.read_text() == PLAIN


_WITHOUT = """
import sys
sys.modules.update(dict.fromkeys(sys.argv.pop(1).split()))
from reprise_cli.main import main
main()
"""
_LINUX = "reprise_core.linux reprise_agent grpc psutil"


@pytest.mark.parametrize(
    ("absent", "words", "status", "said"),
    [
        (_LINUX, ["compare", "jobs.txt", "jobs.txt", "--html", "page.html"], 0, "Criteria"),
        (f"{_LINUX} polars", ["screen", "jobs.txt"], 125, "the extra `screen`"),
    ],
)
def test_a_laptop_needs_nothing_of_a_node(laptop, absent, words, status, said):
    laptop.file(PLAIN, "jobs.txt")
    argv = [sys.executable, "-c", _WITHOUT, absent, *words]
    done = subprocess.run(argv, cwd=laptop.folder, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    assert said in done.stdout + done.stderr


def test_without_sacct_it_gives_the_command(laptop, monkeypatch):
    monkeypatch.setattr(
        "reprise_advisor.exports.sacct.job_variables", lambda: {"PATH": str(laptop.folder)}
    )
    assert "sacct --allusers" in laptop.refusal("screen")

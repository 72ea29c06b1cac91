"""One history in every form that people export and save it in. Each must give the same report."""

import bz2
import csv
import datetime
import gzip
import io
import json
import lzma
import re
import tarfile
import time
import zipfile

import openpyxl
import pytest
import zstandard

from reprise_advisor.exports import text
from tests.screen.centre import COLUMNS, DAY, HOUR, JANUARY, Run, clock, export

NOON = JANUARY + 12 * DAY + 12 * HOUR
RUNS = [
    Run("1234501", "TIMEOUT", NOON, DAY + 60, "run_017", nodes=2, gpus=4, wait=120),
    Run("1234502", "COMPLETED", NOON + 2 * DAY, 13 * HOUR, "run_018", nodes=2, gpus=4),
    Run("1234503_7", "PREEMPTED", NOON, 300, "café", "user2", gpus=1, limit=2 * HOUR),
    Run("1234503_7", "TIMEOUT", NOON + 600, 2 * HOUR, "café", "user2", gpus=1, limit=2 * HOUR),
    Run("1234504", "CANCELLED by 1000", NOON, wait=None),
    Run("1234505", "OUT_OF_MEMORY", NOON + DAY, HOUR, "big", qos="long", limit=7 * DAY),
    Run("1234506", "PENDING", NOON + 3 * DAY, wait=None),
]
ROWS = [run.cells() for run in RUNS]
ROWS[1:1] = [RUNS[0].step("batch", "batch"), RUNS[0].step("0", "python")]
PLAIN = export(ROWS)
TIMES = ("Submit", "Eligible", "Start", "End")


def figures(found):
    return {key: value for key, value in found.items() if key not in ("rows", "notes")}


@pytest.fixture
def expected(laptop, cache={}):  # noqa: B006
    if not cache:
        cache.update(figures(laptop.screen(PLAIN)))
    return cache


def test_the_reference_is_right(laptop):
    found = laptop.screen(PLAIN)
    assert (found["allocations"], found["timeouts"], found["preemptions"]) == (5, 2, 1)
    assert found["timeout_node_hours"] == pytest.approx(2 * (24 + 1 / 60) + 2)
    assert found["timeout_gpu_hours"] == pytest.approx(4 * (24 + 1 / 60) + 2)
    kinds = {"allocations": 5, "steps": 2, "never_started": 2, "duplicates": 0, "unreadable": 0}
    assert found["rows"] == {"read": 9, **kinds, "other_lines": 1}
    assert found["notes"] == []


def spreadsheet(delimiter=",", quoting=csv.QUOTE_MINIMAL, **changes):
    """`changes` rewrite a column's cells."""
    out = io.StringIO()
    writer = csv.writer(out, delimiter=delimiter, quoting=quoting)
    writer.writerow(COLUMNS)
    writer.writerows([changes.get(key, str)(cell) for key, cell in row.items()] for row in ROWS)
    return out.getvalue()


def dated(rewrite):
    def cell(text):
        if not text[0].isdigit():
            return text
        moment = datetime.datetime.fromisoformat(text + "Z")
        return moment.strftime(rewrite) if isinstance(rewrite, str) else rewrite(moment.timestamp())

    return spreadsheet(";", **dict.fromkeys(TIMES, cell))


def timed(rewrite):
    def cell(text):
        if not text:
            return text
        days, hours, minutes, seconds = map(int, ["0", *re.split("[-:]", text)][-4:])
        return rewrite(days * DAY + hours * HOUR + minutes * 60 + seconds)

    rows = [row | {key: cell(row[key]) for key in ("Elapsed", "Timelimit")} for row in ROWS]
    # Without an End, nothing could stand in for an Elapsed that was not understood.
    return export(rows, [column for column in COLUMNS if column != "End"], ";")


WIDTHS = dict.fromkeys(COLUMNS, 19) | {"AllocTRES": 90, "Flags": 30, "State": 10, "NNodes": 4}


def fixed(rows=ROWS, widths=WIDTHS, header=True):
    def cell(text, width):
        raw = text.encode()
        return (raw if len(raw) <= width else raw[: width - 1] + b"+").rjust(width) + b" "

    heads = [{key: key[:width] for key, width in widths.items()}]
    heads += [{key: "-" * width for key, width in widths.items()}]
    lines = heads * header + rows
    return b"".join(b"".join(cell(row[k], w) for k, w in widths.items()) + b"\n" for row in lines)


def as_json(runs, wrapped):
    def number(value):
        return (
            {"set": value is not None, "infinite": False, "number": value or 0}
            if wrapped
            else value
        )

    def job(run):
        parent, _, task = run.id.partition("_")
        state, ran = run.state.split()[0], run.wait is not None
        tres = [("node", None, run.nodes), ("gres", "gpu:a100", run.gpus), ("gres", "gpumem", 9)]
        return {
            "job_id": int(parent) + 500 * bool(task),
            "array": {
                "job_id": int(parent) * bool(task),
                "task_id": number(int(task) if task else None),
            },
            "state": {"current": [state] if wrapped else state},
            "time": {
                "submission": run.submit,
                "eligible": run.submit,
                "limit": number(run.limit // 60),
                "start": ran and run.start,
                "end": ran and run.end,
                "elapsed": ran * run.elapsed,
            },
            "tres": {"allocated": [{"type": t, "name": n, "count": c} for t, n, c in tres if ran]},
            **{key: getattr(run, key) for key in ("name", "user", "account", "partition", "qos")},
        }

    return {"meta": {}, "jobs": list(map(job, runs)), "errors": []}


def zipped(**files):
    with zipfile.ZipFile(out := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return out.getvalue()


def tarred(content):
    with tarfile.open(fileobj=(out := io.BytesIO()), mode="w:gz") as archive:
        member = tarfile.TarInfo("jobs.txt")
        member.size = len(content)
        archive.addfile(member, io.BytesIO(content))
    return out.getvalue()


def workbook(rows=ROWS, notes=False):
    def typed(key, cell):
        if key in TIMES and cell[0].isdigit():
            return datetime.datetime.fromisoformat(cell)
        if re.fullmatch(r"..:..:..", cell):
            return datetime.time.fromisoformat(cell)
        return float(cell) if re.fullmatch(r"[0-9.]+", cell) else cell

    book = openpyxl.Workbook()
    for row in [["Jobs of January 2025"], [], COLUMNS]:
        book.active.append(row)
    for row in rows:
        book.active.append([typed(*item) for item in row.items()])
    if notes:
        book.create_sheet("Notes", 0).append(["Exported on 3 April"])
    book.save(out := io.BytesIO())
    return out.getvalue()


def whole_ids(rewrite):
    return spreadsheet(JobID=lambda cell: rewrite(int(cell)) if cell.isdigit() else cell)


HEADER, *LINES = PLAIN.splitlines(keepends=True)
NO_HEADER = ("--format", ",".join(COLUMNS))
FORMS = {
    "trailing delimiter": PLAIN.replace("\n", "|\n"),
    **{
        f"delimiter {d!r}": export(ROWS, delimiter=d)
        for d in (";", "\t", "|#", " | ", "SEP", "¦", ",")
    },
    "columns reversed": export(ROWS, COLUMNS[::-1]),
    "lower case": HEADER.lower() + "".join(LINES),
    "spaced names": HEADER.replace("Job", "Job ") + "".join(LINES),
    "no header": ("".join(LINES), *NO_HEADER),
    "no header, trailing": ("".join(LINES).replace("\n", "|\n"), *NO_HEADER),
    "no header, odd delimiter": (export(ROWS, delimiter="|#", header=False), *NO_HEADER),
    "fixed": fixed(),
    "fixed, trimmed": re.sub(rb" +\n", b"\n", fixed()),
    "fixed, padded": fixed().replace(b"\n", b"  \t\n"),
    "fixed, no header": (
        fixed(header=False),
        "--format",
        ",".join(f"{k}%{w}" for k, w in WIDTHS.items()),
    ),
    "JSON of 21.08": json.dumps(as_json(RUNS, False)),
    "JSON of 23.11": "sacct: warning\n" + json.dumps(as_json(RUNS, True), indent=2),
    "JSON with points": re.sub(r"(: [0-9]+)", r"\1.0", json.dumps(as_json(RUNS, True))),
    "JSON twice": json.dumps(as_json(RUNS[:4], True)) + json.dumps(as_json(RUNS[2:], True)),
    "JSON's jobs": json.dumps(as_json(RUNS, True)["jobs"]).encode("utf-16"),
    "JSON lines": "\n".join(map(json.dumps, as_json(RUNS, True)["jobs"])),
    **{module.__name__: module.compress(PLAIN.encode()) for module in (gzip, bz2, lzma, zstandard)},
    "zip": zipped(a=export(ROWS[:5]), b=export(ROWS[3:]), **{"__MACOSX/._a": "\0"}),
    "tar": tarred(PLAIN.encode()),
    "workbook": workbook(),
    **{name: PLAIN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32")},
    "CRLF": PLAIN.replace("\n", "\r\n"),
    "CR": PLAIN.replace("\n", "\r"),
    "blank rows": "\n" + PLAIN.replace("\n", "\n\n|||\n"),
    "titles": "Jobs of 2025, by state\n$ sacct -P --format=JobID,State,Start -S 2025-01-01\n\n"
    + PLAIN,
    "padded title": "Report for 2025" + "," * 15 + "\n" + spreadsheet(),
    "repeated headers": "".join(HEADER + line for line in LINES),
    "different headers": export(ROWS[:5]) + export(ROWS[3:], COLUMNS[::-1], ";"),
    "sorted": "".join(sorted([HEADER, *LINES])),
    "twice": PLAIN * 2,
    "CSV": spreadsheet(),
    "all quoted": spreadsheet(";", csv.QUOTE_ALL),
    "a line in each cell": "".join(f'"{line}",,\n' for line in PLAIN.splitlines()),
    "split at its commas": "".join(
        line + "," * (9 - line.count(",")) + "\n" for line in PLAIN.splitlines()
    ),
    **{
        f"dates {pattern}": dated(pattern)
        for pattern in (
            *("%Y-%m-%d %H:%M:%S", "%-m/%-d/%Y %-H:%M", "%d/%m/%y %H:%M", "%d.%m.%Y %H:%M:%S"),
            *(
                "%m/%d/%Y %I:%M:%S %p",
                "%d-%b-%Y %H:%M",
                "%b %d, %Y %H:%M",
                "%Y-%m-%dT%H:%M:%S.000Z",
            ),
        )
    },
    "dates with a zone": dated(lambda t: time.strftime("%FT%T-05:00", time.gmtime(t - 5 * HOUR))),
    "Unix times": dated(int),
    "dates as days": dated(lambda t: f"{t / DAY + 25569:.8f}".replace(".", ",")),
    "durations in hours": timed(lambda s: f"{s // HOUR}:{s // 60 % 60:02}:{s % 60:02}"),
    "durations as days": timed(lambda s: f"{s / DAY:.9f}"),
    "durations as times": timed(
        lambda s: clock(s) if s >= DAY else time.strftime("%r", time.gmtime(s))
    ),
    "durations of Python": timed(lambda s: str(datetime.timedelta(seconds=s))),
    "step 0 as a number": spreadsheet(JobID=lambda cell: cell.removesuffix(".0")),
    "ids with a point": whole_ids(float),
    "ids with commas": whole_ids("{:,}".format),
    "counts with a point": spreadsheet(
        NNodes=float, AllocTRES=lambda cell: cell.replace("node", "x")
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_form(laptop, expected, form):
    found = (
        laptop.screen(*FORMS[form])
        if isinstance(FORMS[form], tuple)
        else laptop.screen(FORMS[form])
    )
    assert figures(found) == expected
    assert found["notes"] == []


@pytest.mark.parametrize("form", ["fixed", "JSON of 23.11", "dates %-m/%-d/%Y %-H:%M", "CSV"])
def test_overlapping_exports_of_different_forms(laptop, expected, form):
    found = laptop.screen(PLAIN, laptop.file(FORMS[form]))
    assert figures(found) == expected
    assert found["rows"]["duplicates"] >= len(RUNS)


def test_overlapping_exports_in_different_time_zones(laptop, expected, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "EST5")
        time.tzset()
        found = laptop.screen(PLAIN, laptop.file(FORMS["JSON of 23.11"]))
    assert figures(found) == expected
    assert "time zones" in found["notes"][0]


@pytest.mark.parametrize("moment", [NOON + 60, NOON + HOUR])
def test_a_later_export_tells_how_a_job_went_on(laptop, expected, moment):
    earlier = [run.as_of(moment) for run in RUNS if run.submit <= moment]
    assert figures(laptop.screen(PLAIN, earlier)) == expected
    assert figures(laptop.screen(earlier, laptop.file(PLAIN))) == expected


def test_a_sheet_of_notes_is_named_and_left_out(laptop, expected):
    found = laptop.screen(workbook(notes=True))
    assert figures(found) == expected
    assert "Notes names no columns" in found["notes"][0]
    assert "--format" in laptop.refusal("screen", laptop.file(workbook([], notes=True)))


def test_a_byte_that_is_not_utf_8_stays_in_its_cell(laptop, expected):
    found = laptop.screen(PLAIN.encode().replace(b"|big", b"|b\xe9\xff"))
    assert (figures(found), found["rows"]["unreadable"]) == (expected, 0)


def test_a_pipe_and_a_folder(laptop, expected):
    piped = laptop.run("screen", "--json", "-", input=FORMS["gzip"])
    assert figures(json.loads(piped.stdout)) == expected
    laptop.file(ROWS[:5]), laptop.file(ROWS[4:])
    assert figures(laptop.screen(laptop.folder)) == expected


NAMES = ["a|b", "a|1|2|TIMEOUT", "two\nlines", "a|b\nc|d", '"open', "5\" disk, 'x'", "a\nb\nc"]
PLACES = {
    "last": COLUMNS,
    "first": ("JobName", *COLUMNS[:-1]),
    "second": (COLUMNS[0], "JobName", *COLUMNS[1:-1]),
    "last but one": (*COLUMNS[:-2], "JobName", COLUMNS[-2]),
}


def odd_runs():
    return [
        Run(str(100 + number), "TIMEOUT", NOON + number, name=name, user=f"u{number}")
        for number, name in enumerate(each for name in NAMES for each in (name, "plain"))
    ]


def names_in(found):
    assert found["rows"]["unreadable"] == 0, found["notes"]
    return {each["job"]: each["example"] for each in found["candidates"]}


@pytest.mark.parametrize("block", [text.BLOCK, 500])
@pytest.mark.parametrize("place", PLACES)
def test_names_that_hold_the_delimiter_or_a_line_break(laptop, monkeypatch, place, block):
    monkeypatch.setattr(text, "BLOCK", block)
    found = laptop.screen(export(odd_runs(), PLACES[place]))
    assert names_in(found) == {run.id: run.name for run in odd_runs()}
    assert "5 rows read although" in found["notes"][0]


def test_the_same_names_from_a_spreadsheet_and_in_fixed_width(laptop):
    expected = {run.id: run.name for run in odd_runs()}
    for delimiter in ",|":
        writer = csv.DictWriter(out := io.StringIO(), PLACES["second"], delimiter=delimiter)
        writer.writeheader()
        writer.writerows(run.cells() for run in odd_runs())
        assert names_in(laptop.screen(out.getvalue())) == expected
    assert names_in(laptop.screen(fixed([run.cells() for run in odd_runs()]))) == expected


def test_a_later_block_settles_the_order_of_day_and_month(laptop, monkeypatch):
    runs = [Run(str(100 + n), "TIMEOUT", JANUARY + n * DAY // 2) for n in range(30)]
    rewritten = re.sub(r"(....)-(..)-(..)T", r"\2/\3/\1 ", export(runs))
    expected = figures(laptop.screen(runs))
    monkeypatch.setattr(text, "BLOCK", 1500)
    assert figures(laptop.screen(rewritten)) == expected

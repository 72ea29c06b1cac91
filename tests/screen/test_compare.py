"""Verdicts on generated trials whose outcome is known."""

import dataclasses
import functools
import json
import statistics

import pytest

from tests.screen.centre import APRIL, DAY, HOUR, JANUARY, Centre, Run, export, stamp

PASS, FAIL, TOO_LITTLE = "pass", "fail", "too little data"
centre = functools.cache(Centre)


@pytest.fixture
def trial(laptop, cache={}):  # noqa: B006
    """Compares the same 90 days before with what it is given."""
    before, plan = laptop.file(centre().snapshot()), laptop.folder / "plan.toml"
    if not cache:
        laptop.run("screen", before, "--plan", plan)
        cache["plan"] = plan.read_text()
    plan.write_text(cache["plan"])
    return lambda after, *flags: laptop.compare(before, after, "--plan", plan, *flags)


def verdicts(result):
    return {key: each["verdict"] for key, each in result["criteria"].items()}


def requests(before, after):
    days = [JANUARY + DAY + n * DAY for n in range(before)] + [
        APRIL + DAY + n * DAY for n in range(after)
    ]
    rows = (f"{stamp(day)[:10]},user{n},{'yes' if n % 4 else 'no'}\n" for n, day in enumerate(days))
    return "date,user,granted\n" + "".join(rows)


def test_a_trial_that_worked(laptop, trial):
    after = centre(2, APRIL, reprise=True)
    job = next(runs[0].id for habit, runs in after.pieces if habit.user == "geo07")
    tally = {
        "checkpoints": [],
        "checkpoints_taken": 4,
        "checkpoint_seconds": 50,
        "seconds_used": 8 * HOUR,
    }
    listing = json.dumps({"jobs": [tally | {"job_id": job}, tally | {"job_id": None}]})
    flags = ("--exceptions", laptop.file(requests(80, 8)), "--checkpoints", laptop.file(listing))
    result = trial(after.snapshot(), *flags)
    assert set(verdicts(result).values()) == {result["verdict"]} == {PASS}
    assert result["criteria"]["exception_grants"]["before"] == pytest.approx(60 / 3, rel=0.02)
    saved = {
        each["application"]: each["checkpoints"]
        for each in result["candidates"]
        if each["checkpoints"]
    }
    assert saved == {
        "ocean": {"jobs": 1, "count": 4, "mean_seconds": 12.5, "every_seconds": 2 * HOUR}
    }

    for side, truth in (("before", centre()), ("after", after)):
        for each in result["candidates"][:3]:
            took = [
                runs[-1].end - runs[0].submit
                for habit, runs in truth.pieces
                if habit.name.startswith(each["application"])
            ]
            quicker = statistics.mean(each["completion_time"][side] >= true for true in took)
            assert quicker == pytest.approx(0.5, abs=0.03)
        assert result[side]["window"]["days"] == pytest.approx(90, abs=1)
        ran = [run for run in truth.runs if run.start < truth.end]
        waits = result["criteria"]["wait"][side]
        assert waits == pytest.approx(statistics.median(run.wait for run in ran), rel=0.01)
        backfilled = result["criteria"]["backfilled_share"][side]
        assert backfilled == pytest.approx(
            statistics.mean(run.backfilled for run in ran), abs=0.001
        )


def test_a_shorter_window_in_which_nothing_changed(trial):
    result = trial(centre(3, APRIL, days=40).snapshot())
    for key in ("exposed_node_hours", "exposed_gpu_hours"):
        low, high = result["criteria"][key]["interval"]
        assert low < 0 < high
        assert verdicts(result)[key] == FAIL
    assert result["verdict"] == FAIL
    assert any("--duplicates" in warning for warning in result["warnings"])


def test_a_trial_that_slowed_the_work_and_the_queue(trial):
    result = trial(centre(2, APRIL, reprise=True, slowdown=2, congestion=2).snapshot())
    assert [verdicts(result)[key] for key in ("exposed_node_hours", "completion_time", "wait")] == [
        PASS,
        FAIL,
        FAIL,
    ]


def test_three_days_decide_no_median(trial):
    result = trial(centre(2, APRIL, days=3, reprise=True).snapshot())
    assert [verdicts(result)[key] for key in ("completion_time", "wait")] == [TOO_LITTLE] * 2
    assert any("covers only" in warning for warning in result["warnings"])


def test_running_less_is_not_a_pass(trial):
    quiet = [
        run
        for run in centre(3, APRIL).snapshot()
        if run.user == "eng01" or run.submit < APRIL + 9 * DAY
    ]
    exposed = trial(quiet)["criteria"]["exposed_node_hours"]
    assert exposed["interval"][1] < exposed["threshold"]
    assert (exposed["verdict"], "ran less" in exposed["why"]) == (TOO_LITTLE, True)


def test_changed_limits_and_partitions_are_named(trial):
    def changed(run):
        limit = 2 * DAY if run.partition == "gpu" else run.limit
        return dataclasses.replace(
            run, limit=limit, partition=run.partition.replace("spot", "scavenge")
        )

    warnings = " ".join(
        trial(list(map(changed, centre(2, APRIL, reprise=True).snapshot())))["warnings"]
    )
    assert "on partition gpu in QOS normal changed from 1d to 2d" in warnings
    assert "only AFTER has jobs on scavenge" in warnings
    assert "segment (ml09) moved from partition spot to scavenge" in warnings


PLAN = """[thresholds]
completion_time = "+10%"
completed_share = "-10%"
[[candidates]]
application = "job_1"
"""


def steady(begin):
    return [
        Run(str(begin // 1000 + n), submit=begin + n * DAY // 2, elapsed=10 * HOUR)
        for n in range(60)
    ]


def test_chains_that_still_run_are_not_left_out(laptop):
    """Counting only what completed, everything would look ten times quicker."""
    after = [
        dataclasses.replace(run, elapsed=HOUR if n % 3 == 0 else 90 * DAY).as_of(APRIL + 30 * DAY)
        for n, run in enumerate(steady(APRIL))
    ]
    result = laptop.compare(steady(JANUARY), after, "--plan", laptop.file(PLAN))
    assert result["candidates"][0]["chains"]["after"] == {"all": 60, "completed": 20, "open": 40}
    assert verdicts(result)["completion_time"] == FAIL


def test_work_that_fails_quickly_is_not_a_gain(laptop):
    after = [
        dataclasses.replace(run, state="FAILED", elapsed=60) if n % 2 else run
        for n, run in enumerate(steady(APRIL))
    ]
    found = verdicts(laptop.compare(steady(JANUARY), after, "--plan", laptop.file(PLAN)))
    assert (found["completion_time"], found["completed_share"], found["wait"]) == (PASS, FAIL, None)


def test_without_a_plan_there_are_figures_and_no_verdicts(laptop):
    before = [dataclasses.replace(run, state="TIMEOUT") for run in steady(JANUARY)]
    result = laptop.compare(before, steady(APRIL))
    assert (result["verdict"], result["criteria"]["exposed_node_hours"]["change"]) == (None, -1)
    assert "There are none" in laptop.run("compare", steady(JANUARY), steady(APRIL)).stdout


def test_a_missing_column_leaves_only_its_criteria_open(laptop):
    columns = ("JobID", "User", "State", "Submit", "Start", "End", "JobName")
    after, plan = (
        laptop.file(export(steady(APRIL), columns)),
        PLAN.replace("completed_share", "wait"),
    )
    result = laptop.compare(steady(JANUARY), after, "--plan", laptop.file(plan))
    assert (verdicts(result)["completion_time"], verdicts(result)["wait"]) == (PASS, TOO_LITTLE)
    assert "sacct --allusers" in result["notes"][0]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"+10%"', "0.1", "with its sign"),
        ('"+10%"', '"10%"', "a fall or a rise"),
        ("completion_time", "completion", "the nearest is completion_time"),
        ("application", "app", "candidates 1 application"),
        ('"job_1"', "“job”", "line 5"),
        (PLAN, "", "it needs"),
    ],
)
def test_a_bad_plan(laptop, old, new, message):
    assert message in laptop.refusal(
        "compare", "a", "b", "--plan", laptop.file(PLAN.replace(old, new))
    )


def test_an_agreed_plan_is_not_overwritten(laptop):
    plan = laptop.file(PLAN)
    assert "agreed" in laptop.refusal("screen", [Run("10", "TIMEOUT")], "--plan", plan)
    assert plan.read_text() == PLAN


def test_the_list_of_requests_as_a_spreadsheet_saves_it(laptop):
    text = 'Requests;;\n\nWhy;Request date;Decision\n"a;\nb";13/01/2025;Approved\n;;\n'
    text += (
        "c;02/04/2025 10:00;denied\nWhy;Request date;Decision\nd;03/04/2025;\ne;03/04/2024;yes\n"
    )
    listed = laptop.file(text.replace("\n", "\r\n").encode("utf-16"))
    result = laptop.compare(steady(JANUARY), steady(APRIL), "--exceptions", listed)
    months = result["before"]["window"]["days"] / 30
    counts = [
        round(result["criteria"][f"exception_{key}"][side] * months)
        for key in ("requests", "grants")
        for side in ("before", "after")
    ]
    assert counts == [1, 2, 1, 0]
    assert "1 of 4 exception requests" in result["notes"][0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("date,granted\n01/02/2025,yes\n", "--dates"),
        ("date,granted\nsoon,yes\n", 'line 2: "soon" is not a date'),
        ("date,granted\n2025-01-02,maybe\n", 'line 2: "maybe"'),
        ("date,why,granted\n2025-01-02,a,b,yes\n", "line 2 has 4 cells"),
        ("user,granted\na,yes\n", "no column of dates"),
    ],
)
def test_a_bad_list_of_requests(laptop, text, message):
    assert message in laptop.refusal("compare", "a", "b", "--exceptions", laptop.file(text))


def test_an_export_without_earlier_runs_cannot_pass(trial):
    after = centre(2, APRIL, reprise=True).snapshot()
    completion = trial([run for run in after if run.state != "REQUEUED"])["criteria"][
        "completion_time"
    ]
    assert (completion["verdict"], "--duplicates" in completion["why"]) == (TOO_LITTLE, True)


def test_a_stray_job_does_not_stretch_a_window(laptop):
    after = laptop.file([Run("7", submit=APRIL - 300 * DAY), *steady(APRIL)])
    result = laptop.compare(steady(JANUARY), after)
    assert result["after"]["window"]["days"] == result["before"]["window"]["days"]
    assert "1 of its jobs lie outside" in result["notes"][0]
    told = laptop.compare(steady(JANUARY), after, "--after-days", "2025-04-02..2025-04-11")["after"]
    assert (round(told["window"]["days"]), told["allocations"]) == (10, 20)


def test_the_owners_answers_are_not_overwritten(laptop):
    words = ("screen", [Run("10", "TIMEOUT")], "--csv", sheet := laptop.folder / "a.csv")
    laptop.run(*words), laptop.run(*words)
    sheet.write_bytes(sheet.read_bytes().replace(b',""\r\n', b",no\r\n"))
    assert "answers" in laptop.refusal(*words)


@pytest.mark.parametrize("value", ["NaN", "Infinity", "-1", "null"])
def test_a_bad_listing_of_the_store(laptop, value):
    listing = laptop.file(f'{{"jobs": [{{"checkpoints": [], "seconds_used": {value}}}]}}')
    assert "jobs.0.seconds_used" in laptop.refusal("compare", "a", "b", "--checkpoints", listing)

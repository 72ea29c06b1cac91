"""What `screen` finds, against a generated history whose truth is known."""

import collections
import itertools

import pytest

from tests.screen.centre import DAY, HOUR, JANUARY, Centre, Run

CUT_OFF = ("TIMEOUT", "PREEMPTED")


def hours(runs, size):
    return pytest.approx(sum(run.elapsed * getattr(run, size) for run in runs) / HOUR)


def test_a_generated_history(laptop):
    centre = Centre()
    found = laptop.screen(centre.runs)
    timeouts = [run for run in centre.runs if run.state == "TIMEOUT"]
    cut_off = [run for run in centre.runs if run.state in CUT_OFF]
    assert (found["allocations"], found["timeouts"]) == (len(centre.runs), len(timeouts))
    assert found["preemptions"] == len(cut_off) - len(timeouts)
    assert found["timeout_node_hours"] == hours(timeouts, "nodes")
    assert found["timeout_gpu_hours"] == hours(timeouts, "gpus")
    assert sum(week["exposed_node_hours"] for week in found["periods"]) == hours(cut_off, "nodes")
    for kind in ("user", "account", "partition"):
        assert {row["name"]: row["exposed_gpu_hours"] for row in found[f"{kind}s"]} == {
            name: hours([run for run in cut_off if getattr(run, kind) == name], "gpus")
            for name in {getattr(run, kind) for run in cut_off}
        }

    chains = [runs for _, runs in centre.pieces if len(runs) > 1]
    ways = collections.Counter(
        "requeued" if a.id == b.id else "same_name" if a.name == b.name else "similar_name"
        for runs in chains
        for a, b in itertools.pairwise(runs)
    )
    again = found["resubmissions"]
    assert len(ways) == 3
    assert {how: again[how] for how in ways} == ways
    assert {row["runs"]: row["chains"] for row in again["lengths"]} == collections.Counter(
        map(len, chains)
    )
    assert again["completed_chains"] == sum(runs[-1].state == "COMPLETED" for runs in chains)
    longest = max(chains, key=lambda runs: (len(runs), runs[-1].end - runs[0].submit))
    assert again["longest"][0]["jobs"] == list(dict.fromkeys(run.id for run in longest))

    ranked = {row["application"]: row for row in found["candidates"]}
    assert (ranked["finetune"]["rank"], ranked["jupyter"]["rank"]) == (1, len(ranked))
    assert ranked["md_gromacs"]["program"] == "GROMACS"
    assert ranked["md_gromacs"]["exposed_node_hours"] > ranked["assembly"]["exposed_node_hours"]
    assert ranked["md_gromacs"]["rank"] > ranked["assembly"]["rank"]

    long = [run for run in centre.runs if run.qos == "week"]
    assert found["long_qos"]["node_hours"] == hours(long, "nodes")
    assert {row["user"] for row in found["long_qos"]["users"]} == {run.user for run in long}

    (flood,) = found["floods"]["groups"]
    assert (flood["application"], flood["jobs"]) == ("tile", len(centre.flood))
    assert flood["packed_jobs"] == len({run.start // DAY for run in centre.flood})
    assert flood["saved_node_hours"] == pytest.approx((flood["jobs"] - flood["packed_jobs"]) / 60)


def test_which_names_are_one_application(laptop):
    groups = {
        "run": ["run_017", "run_018", "run", "run2", "run_restart", "run-2025-01-31T10:00"],
        "lr#_a": ["lr0.01_a", "lr1e-5_a"],
        "job": ["job-3f2b8c1e-9d4a-4b7e-8c6f-0a1b2c3d4e5f", "job_9fceb02d", "job_fceb0d2a"],
        "(a number)": ["17", "18_2"],
        "runner": ["runner"],
    }
    names = [name for group in groups.values() for name in group]
    found = laptop.screen([Run(str(10 + n), "TIMEOUT", name=name) for n, name in enumerate(names)])
    assert {row["name"]: row["timeouts"] for row in found["applications"]} == {
        name: len(group) for name, group in groups.items()
    }


def test_a_step_gives_the_program_away(laptop):
    runs = [Run("10", "TIMEOUT", name="protein"), Run("11", "TIMEOUT", name="chamber")]
    found = laptop.screen([*runs, runs[0].step("0", "gmx_mpi")])
    assert [row["program"] for row in found["candidates"]] == [None, "GROMACS"]


ENDED = JANUARY + HOUR


@pytest.mark.parametrize(
    ("later", "resubmitted"),
    [
        ([Run("20", submit=ENDED)], 1),
        ([Run("20", submit=ENDED + 72 * HOUR + 1)], 0),
        ([Run("20", submit=ENDED - 1)], 0),
        ([Run("20", submit=JANUARY, held=HOUR)], 1),
        ([Run("20", submit=ENDED, user="other")], 0),
        ([Run("20", submit=ENDED, name="other")], 0),
        ([Run("20", "PENDING", ENDED, wait=None)], 1),
        ([Run("20", "CANCELLED", ENDED, wait=None)], 0),
        ([Run("20_1", submit=ENDED)], 0),
        ([Run(str(20 + n), submit=ENDED + n) for n in range(5)], 2),
    ],
)
def test_the_rule_for_resubmissions(laptop, later, resubmitted):
    found = laptop.screen([Run("10", "TIMEOUT"), Run("11", "TIMEOUT"), *later])
    assert found["resubmissions"]["resubmitted"] == resubmitted


def test_an_arrays_next_task_is_not_a_resubmission(laptop):
    tasks = [Run(f"10_{n}", "TIMEOUT", held=n * HOUR) for n in range(4)]
    found = laptop.screen([*tasks, Run("11_2", submit=JANUARY + DAY)])
    assert [chain["jobs"] for chain in found["resubmissions"]["longest"]] == [["10_2", "11_2"]]


def test_long_qos_by_name_by_limit_or_as_told(laptop):
    limits = {"normal": DAY, "debug": HOUR, "gold": 5 * DAY, "long": DAY}
    path = laptop.file([Run(str(10 + n), qos=q, limit=limits[q]) for n, q in enumerate(limits)])

    def long(*flags):
        return {row["qos"] for row in laptop.screen(path, *flags)["long_qos"]["qos"]}

    assert long() == {"gold", "long"}
    assert long("--long-qos", "debug,Gold") == {"debug", "gold"}

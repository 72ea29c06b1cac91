"""Which of a script's jobs a run is, however the script is written."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reprise_agent.files.outputs import without_repeats
from reprise_agent.runs import matching
from reprise_agent.runs.matching import Known
from reprise_proto.v1.record_pb2 import CheckpointSummary, JobRecord, Pass

TIMES = itertools.count(1)


def seen(attempt, command="train", **facts):
    facts = {name: str(value).encode() for name, value in facts.items()}
    return Pass(id=str(next(TIMES)), attempt=attempt, command=command.encode(), facts=facts)


def job(name, state, attempt=0, **facts):
    mark = seen(attempt, **facts)
    mark.first_seen = next(TIMES)
    record = JobRecord(state=state, checkpoints=[CheckpointSummary()], updated=next(TIMES))
    return Known(name, mark, record)


def done(name, **facts):
    return job(name, JobRecord.FINISHED, **facts)


def stopped(name, **facts):
    return job(name, JobRecord.STOPPED, **facts)


@pytest.mark.parametrize(
    ("known", "facts", "expected"),
    [
        ([done("a"), stopped("b")], {}, "a"),
        ([done("a", attempt=1), stopped("b")], {}, "b"),
        ([done("a", SEED=1), stopped("b", SEED=2)], {"SEED": 2}, "b"),
        ([done("a", SEED=1), stopped("b", SEED=2)], {"SEED": 3}, None),
        ([done("a", SEED=1)], {"SEED": 2}, None),
        ([stopped("a", PORT=1)], {"PORT": 2}, "a"),
        ([stopped("a", output=1)], {"output": 2}, "a"),
        ([stopped("a", folder=1)], {"folder": 2}, None),
        ([stopped("a", SEED=1, output=1)], {"SEED": 2, "output": 2}, None),
        ([done("a", PORT=1), stopped("b", command="fit", PORT=1)], {"PORT": 2}, "a"),
        ([done("a", SEED=1), stopped("b", command="fit", SEED=2)], {"SEED": 2}, None),
        ([stopped("a")], {"command": "train --out 1234"}, None),
        ([stopped("a", attempt=1)], {}, "a"),
        ([stopped("a", attempt=1, SEED=1)], {"SEED": 2}, None),
    ],
)
def test_cases(known, facts, expected):
    found = matching.match(seen(1, **facts), known)
    assert (found and found.name) == expected


def test_what_has_changed_before_may_change_again_after_the_end():
    finished = done("a", PORT=2)
    finished.seen.volatile.append("PORT")
    assert matching.match(seen(1, PORT=3), [finished]) == finished


def test_a_changed_command_is_refused_unless_it_is_more_like_one_that_finished():
    known = [done("prep", command="prep"), stopped("fit", command="fit")]
    for each in known:
        each.record.job.command[:] = [b"python", each.name.encode(), b"monday"]
    assert matching.left_behind(seen(1), [b"python", b"fit", b"friday"], known) == known[1]
    assert matching.left_behind(seen(1), [b"other"], known) == known[1]
    assert matching.left_behind(seen(1), [b"python", b"prep", b"friday"], known) is None


def test_a_failure_is_retried_unless_the_script_had_gone_on():
    beside, failed, later = stopped("a"), done("b"), stopped("c")
    assert not matching.is_overtaken(failed, [beside, failed])
    assert matching.is_overtaken(failed, [failed, later])


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.integers(2, 5), st.booleans(), st.data())
def test_no_seed_gets_anothers_job(begun, port_changes, data):
    """Whichever passes the script then skips, and in whatever order it comes to the rest."""
    states = [data.draw(st.sampled_from([done, stopped])) for _ in range(begun)]
    known = [state(str(seed), SEED=seed, PORT=0) for seed, state in enumerate(states)]
    for seed in data.draw(st.lists(st.integers(0, 6), unique=True)):
        found = matching.match(seen(1, SEED=seed, PORT=int(port_changes)), known)
        assert not found or found.name == str(seed)
        if seed < begun and (states[seed] is stopped or not port_changes):
            assert found


@pytest.mark.parametrize(
    ("present", "kept"),
    [
        (b"head\none", b""),
        (b"head\nreprise: x\none\nnew\n", b"reprise: x\nnew\n"),
        (b"two\n", b"two\n"),
        (b"other head\none\n", b"other head\n"),
        (b"head\nhead\n", b"head\n"),
    ],
)
def test_only_what_a_script_prints_again_is_dropped(present, kept):
    assert without_repeats(present, b"head\none\ntwo\n") == kept

"""Verdicts, kinds of node and JUnit, and what `reprise drill` refuses before it tries anything."""

import time
from typing import get_args
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reprise_drill import junit, runs
from reprise_drill.kinds import MOST_KINDS, Node, kinds_of
from reprise_drill.verdicts import Case, Verdict, overall
from reprise_proto.errors import RepriseError

ANY_TEXT = st.text(st.characters(), max_size=20)
CASES = st.builds(Case, ANY_TEXT, st.sampled_from(get_args(Verdict)), ANY_TEXT, output=ANY_TEXT)


@settings(derandomize=True, max_examples=50, deadline=None, database=None)
@given(st.lists(CASES, min_size=1, max_size=4))
def test_junit_is_xml_whatever_a_job_prints_and_shows_every_case_that_did_not_pass(cases):
    root = ElementTree.fromstring(junit.document("stored", cases, time.time()))
    assert len(root.findall(".//testcase")) == int(root.get("tests")) == len(cases)
    for verdict, mark in (("failed", "failure"), ("inconclusive", "error"), ("misfit", "skipped")):
        assert len(root.findall(f".//{mark}")) == sum(case.verdict == verdict for case in cases)


@pytest.mark.parametrize(
    ("verdicts", "expected"),
    [
        ([], "inconclusive"),
        (["misfit"], "inconclusive"),
        (["passed", "misfit"], "passed"),
        (["passed", "inconclusive"], "inconclusive"),
        (["passed", "inconclusive", "failed"], "failed"),
    ],
)
def test_a_drill_passes_only_if_it_proved_something_and_nothing_is_in_doubt(verdicts, expected):
    assert overall(verdicts) == expected


def test_too_many_kinds_are_refused_unless_some_nodes_are_named():
    nodes = [Node(f"n{n}", "x86_64", (f"rack{n}",)) for n in range(MOST_KINDS + 1)]
    with pytest.raises(RepriseError, match="11 kinds of node"):
        kinds_of(nodes, [])
    assert [kind.usable for kind in kinds_of(nodes, ["n3", "n1", "n3"])] == [["n3"], ["n1"]]


def test_a_line_that_only_looks_like_a_message_is_not_one():
    output = '{"reprise": torn}\n50%{"reprise": "started", "text": ""}\n{"reprise": "x", "a": {}\n'
    assert runs.messages(output) == [{"reprise": "started", "text": ""}]


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--all-stored", "--", "true"], "ask for different drills"),
        (["--cluster=pbs"], "expected slurm or kubernetes"),
        (["--junit=absent/report.xml"], "report.xml: No such file"),
        (["--cluster=kubernetes"], "cannot run kubectl"),
    ],
)
def test_what_cannot_be_done_is_refused(desk, words, said):
    assert said in desk.refused("drill", *words, env={"PATH": "/absent"})

"""What people type, and what Slurm and Kubernetes print."""

import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reprise_agent.store.access import access_to
from reprise_core.apiserver.loss import seconds_lost
from reprise_core.apiserver.pod import parse_quantity
from reprise_core.settings import load_settings
from reprise_proto.errors import RepriseError
from reprise_proto.units import parse_duration, parse_rate, parse_size
from reprise_shim.slurm import hostlist
from reprise_shim.slurm.flags import SBATCH
from reprise_shim.slurm.script import Script
from reprise_shim.slurm.step import Step
from tests.fuzz.inputs import examples, mutated, mutated_text, result_or_refusal


@pytest.mark.parametrize("parse", [parse_duration, parse_rate, parse_size, parse_quantity])
@examples(60)
@given(mutated_text("1h30m", "2-03:04:05", "1.5GiB", "1e3 Mbit/s", "500m", "16Gi"))
def test_amounts(parse, text):
    with result_or_refusal(ValueError):  # Their callers add where the text came from.
        assert parse(text) >= 0


@examples(150)
@given(mutated_text("n[08-10,12],m", "a[1-2]b[3-4]c[5-6]", "4(x2),2"))
def test_lists_of_nodes(text):
    for parse in (hostlist.names, hostlist.counts):
        with result_or_refusal():
            assert len(parse(text)) <= 1 << 16


@pytest.mark.parametrize(
    ("parse", "text"), [(hostlist.names, "n[1-300]m[1-300]"), (hostlist.counts, "1(x9999999999)")]
)
def test_a_list_that_is_too_long_is_refused_and_not_cut_short(parse, text):
    with pytest.raises(RepriseError, match="65536"):
        parse(text)


@examples(100)
@given(mutated(b"#!/bin/sh\n#SBATCH -t 5 --job-name='a b' # c\n#SBATCH hetjob\n#SBATCH -HN2\nls\n"))
def test_batch_scripts(text):
    script = Script("job", "", text)
    with result_or_refusal():
        assert all(option.words for option in script.directives("#SBATCH", SBATCH))
        assert not script.requeues_itself


@examples(100)
@given(mutated_text("-N 2-4 -n8 -c 2 --gres=gpu:a:2 --ntasks-per-node 2 -l a.out", "--gpus=3 x"))
def test_steps(text):
    with result_or_refusal():
        step = Step.parse(text.split(" "))
        numbers = (*step.node_range(), step.tasks({}, 2, 2), step.gpus(1, 2) or 0)
        assert min(*numbers, step.cpus({}, 1, 4)) >= 0


@examples(60)
@given(mutated_text('{"seconds": 12, "unsaved_since": 1000}', '[[{"a": 1e308}]]'))
def test_annotations(text):
    assert seconds_lost(text, 2000) >= 0


@examples(80)
@given(mutated(b'store = "/a/b"\nkeep = 3\ncarry = ["x"]\nevery = "5m"\nnotify = "USR1"\n'))
def test_a_configuration_file(tmp_path, data):
    (path := tmp_path / "reprise.toml").write_bytes(data)
    with result_or_refusal():
        assert load_settings(path).store_location


@examples(80)
@given(
    st.sampled_from(["PART", "NOTIFY", "NAME", "KEEP", "EVERY", "STORE", "CARRY", "PIN"]),
    mutated_text("1/2", "USR1", "3", "auto", "s3://a/b", "~/x", "yes"),
)
def test_variables(monkeypatch, name, text):
    with monkeypatch.context() as patch, result_or_refusal():
        patch.setitem(os.environ, f"REPRISE_{name}", text.replace("\0", ""))
        assert load_settings().store_location


@examples(60)
@given(mutated(b'["s3://a"]\naccess_key_id = "k"\nsecret_access_key = "s"\nallow_http = true\n'))
def test_the_list_of_buckets(tmp_path, data):
    (path := tmp_path / "buckets.toml").write_bytes(data)
    path.chmod(0o600)
    with result_or_refusal():
        assert access_to("s3://a", path).secrets


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_the_list_of_buckets_with_any_line_ends(tmp_path, end):
    lines = ['\ufeff["s3://a"]', 'access_key_id = "k"', 'secret_access_key = "s"']
    (path := tmp_path / "buckets.toml").write_bytes(end.join(lines).encode())
    path.chmod(0o600)
    assert access_to("s3://a", path).secrets == ["k", "s"]

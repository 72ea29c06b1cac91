"""Files that come from elsewhere, and a cloud's answers."""

import gzip
import hashlib
import io
import json
import math
import platform
import tarfile
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reprise_advisor.exports.history import read_history
from reprise_agent.criu.install import archive
from reprise_agent.planning import notices
from reprise_agent.service.authority import Authority
from reprise_agent.service.certificates import load_credentials, withdrawn_serials
from reprise_cluster.injection.pod import Shim
from reprise_cluster.manifests import inject_manifests
from reprise_core.options.trial import TrialOptions
from tests.fuzz.inputs import examples, mutated, mutated_text, result_or_refusal
from tests.screen.test_forms import PLAIN

JOB = b"""\
apiVersion: batch/v1
kind: Job
metadata: {name: a, annotations: {reprise.dev/every: 10m}}
spec:
  template:
    spec:
      containers:
        - name: main
          command: &run [python, train.py]
          resources: {limits: {memory: 8Gi, nvidia.com/gpu: 1}}
"""


@examples(60)
@given(mutated(JOB))
def test_manifests(data):
    with result_or_refusal():
        assert "/.reprise/bin/reprise" in inject_manifests(data, "a.yaml", Shim("a:1")).text


@pytest.mark.slow
@examples(100)
@given(mutated(PLAIN.encode()))
def test_accounting_exports(tmp_path, data):
    (path := tmp_path / "export.txt").write_bytes(data)
    with result_or_refusal():
        assert read_history([path], TrialOptions()).runs.height <= data.count(b"|")


def exported(files):
    digests = {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
    facts = {"format": 1, "version": [4, 2], "machine": platform.machine(), "loader": "lib/ld"}
    whole = io.BytesIO()
    with tarfile.open(fileobj=whole, mode="w") as tar:
        for name, data in (
            {"criu.json": json.dumps(facts | {"files": digests}).encode()} | files
        ).items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return whole.getvalue().rstrip(b"\0") + bytes(1024)


BUILD = {"criu": b"program", "lib/ld": b"loader"}


@examples(80)
@given(mutated(exported(BUILD), gzip.compress(exported(BUILD), mtime=0)))
def test_an_exported_criu_is_refused_or_whole(tmp_path, data):
    (path := tmp_path / "criu.tar").write_bytes(data)
    with tempfile.TemporaryDirectory() as build, result_or_refusal():
        archive.unpack(path, Path(build))
        assert {name: Path(build, name).read_bytes() for name in BUILD} == BUILD


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fuzz")
    Authority.create(folder / "authority").issue("n1", "node", [], 60, folder / "tls")
    return folder / "tls"


@pytest.mark.parametrize("name", ["ca.crt", "ca.crl", "tls.crt", "tls.key"])
@examples(20)
@given(st.integers(0, 10**6), st.sampled_from([b"", b"A", b"z", b"/", b"\n", b"\xff"]))
def test_a_folder_of_certificates(certificates, name, place, new):
    whole = (path := certificates / name).read_bytes()
    at = place % len(whole)
    path.write_bytes(whole[:at] + new + whole[at + 1 :])
    try:
        with result_or_refusal():
            assert load_credentials(certificates).facts.serial
            assert not withdrawn_serials(certificates)
    finally:
        path.write_bytes(whole)


@examples(100)
@given(
    st.sampled_from(["aws", "gcp", "azure"]),
    mutated_text(
        '{"action": "stop", "time": "2030-01-02T03:04:05Z"}',
        "TRUE",
        '{"Events": [{"EventType": "Preempt", "Resources": ["n1"],'
        ' "NotBefore": "Mon, 19 Sep 2030 18:29:47 GMT"}]}',
    ),
)
def test_spot_notices(cloud, text):
    def ask(path, *_, **__):
        return SimpleNamespace(text="n1" if "name" in path else text, now=0.0)

    ends = []
    watcher = notices.Notices(cloud, "http://127.0.0.1:1", ends.append)
    watcher._endpoint = SimpleNamespace(ask=ask)
    with result_or_refusal():
        watcher.poll()
    assert all(map(math.isfinite, ends))

"""One cluster for all tests, with Reprise installed from the chart.

With TESTBED_KUBERNETES, from `python -m testbed.kubernetes up`, they use that cluster instead of a
new one, and first upgrade it to the source as it is now.
"""

import contextlib
import os
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from testbed.kubernetes import Kubernetes
from testbed.kubernetes.cluster import SYSTEM
from testbed.kubernetes.node import GATEWAY
from tests.kubernetes.space import Space
from tests.storage import s3

VALUES = {"agent": {"config": {"heartbeat": "6s"}}, "controller": {"priorityBoost": True}}


@pytest.fixture(scope="session")
def installed():
    kept = os.environ.get("TESTBED_KUBERNETES")
    opened = contextlib.nullcontext(Kubernetes.attach(Path(kept))) if kept else Kubernetes.started()
    with opened as cluster:
        cluster.install(VALUES)
        yield cluster


@pytest.fixture
def cluster(installed):
    """With both nodes up and uncordoned, and the chart's values as in VALUES."""
    installed.heal()
    if installed.values != VALUES or installed.release:
        installed.install(VALUES)
    return installed


@pytest.fixture
def new_space(cluster, request):
    """Takes the Pod Security level that the namespace enforces."""
    failures, made = request.session.testsfailed, []

    def make(level="restricted"):
        made.append(Space(cluster, level))
        return made[-1]

    yield make
    if request.session.testsfailed > failures:
        print(*(space.describe() for space in made), sep="\n")
        ours = ("--selector=app.kubernetes.io/name=reprise", f"--namespace={SYSTEM}", "--prefix")
        print(cluster.run("kubectl", "logs", *ours, "--tail=60", check=False).stdout)
    for space in made:
        space.clear()


@pytest.fixture
def space(new_space):
    return new_space()


@pytest.fixture
def bucket(cluster):
    """A real S3 server. `cluster.install(VALUES | bucket.values)` makes it the store."""
    folder = Path(tempfile.mkdtemp(dir=cluster.state))
    server = s3.S3(
        SimpleNamespace(state=folder, logs=cluster.logs), cluster.control, bind="0.0.0.0"
    )
    options = {"endpoint": f"http://{GATEWAY}:{s3.PORT}", "allow_http": True}
    options |= {"access_key_id": s3.KEY_ID, "secret_access_key": server.secret}
    server.values = {"store": {"url": "s3://bucket/reprise", "options": options}}
    yield server
    server.kill()
    server.relay.close()

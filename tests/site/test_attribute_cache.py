"""A job comes to a node whose NFS client remembers its files as they were."""

import contextlib

import pytest

from tests.site.job import MARKS

pytestmark = MARKS


@pytest.fixture
def nodes(vms):
    """They remember for an hour, not for the usual minute, so that no test races the cache."""
    with contextlib.ExitStack() as mounts:
        for node in vms.nodes:
            node.run("mount -t nfs4 -o vers=4.2,nosharecache,actimeo=3600 head:/home /home")
            mounts.callback(node.run, "umount --lazy /home")
        yield vms.nodes


def looks_at(job, node, *paths):
    job.shell(node, f"stat {' '.join(paths)}", check=False)


def test_its_store_was_made_since(vms, nodes, new_job):
    job = new_job("holder.py", "log")
    job.shell(vms.head, "mkdir stores")
    store = f"--store=/home/alice/{job.name}/stores/new"
    looks_at(job, nodes[1], "stores/new")
    job.start(nodes[0], store).reach(0)
    job.checkpoint(nodes[0], "--stop", store)
    assert job.ends() == "85"
    job.start(nodes[1], store).finishes()


def test_its_log_has_grown_since(nodes, new_job):
    job = new_job("holder.py", "log")
    job.start(nodes[0]).reach(0)
    job.checkpoint(nodes[0])
    looks_at(job, nodes[1], "log")
    job.reach(2)
    job.kill(nodes[0])
    job.start(nodes[1]).finishes()
    assert job.read("log") == "line\n" * 4


def test_what_it_has_mapped_was_made_since(vms, nodes, new_job):
    job = new_job("holder.py", "compiled")
    job.shell(vms.head, "mkdir cache")
    looks_at(job, nodes[1], "cache/kernel/code")
    job.start(nodes[0]).reach(0)
    job.checkpoint(nodes[0], "--stop")
    assert job.ends() == "85"
    job.start(nodes[1]).finishes()

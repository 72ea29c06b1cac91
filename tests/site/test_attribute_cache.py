"""A job comes to a node whose NFS client remembers its files as they were.

They are kept away from the job's own folder, each change to which has its entries looked up again.
"""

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


def looks_at(job, node, path):
    job.shell(node, f"stat --dereference {path}", check=False)


def test_its_store_was_made_since(vms, nodes, new_job):
    job = new_job("holder.py", "log")
    job.shell(vms.head, "mkdir -p far/stores")
    store = f"--store=/home/alice/{job.name}/far/stores/new"
    looks_at(job, nodes[1], "far/stores/new")
    job.start(nodes[0], store).reach(0)
    job.checkpoint(nodes[0], "--stop", store)
    assert job.ends() == "85"
    job.start(nodes[1], store).finishes()


def test_its_log_has_grown_since(vms, nodes, new_job):
    job = new_job("holder.py", "log")
    job.shell(vms.head, "mkdir -p far/logs; ln -s far/logs/log")
    job.start(nodes[0]).reach(0)
    job.checkpoint(nodes[0])
    looks_at(job, nodes[1], "log")
    job.reach(2)
    job.kill(nodes[0])
    job.start(nodes[1]).finishes()
    assert job.read("far/logs/log") == "line\n" * 4


def test_its_library_was_installed_since(vms, nodes, new_job):
    job = new_job("holder.py", "library")
    job.shell(vms.head, "mkdir -p ~/env/lib")
    looks_at(job, nodes[1], "~/env/lib/new.so")
    job.shell(vms.head, "cp /usr/lib/*/libz.so.1 ~/env/lib/new.so")
    job.start(nodes[0]).reach(0)
    job.checkpoint(nodes[0], "--stop")
    assert job.ends() == "85"
    job.start(nodes[1]).finishes()

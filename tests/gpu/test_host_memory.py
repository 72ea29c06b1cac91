"""A checkpoint never gets the job killed for memory."""

import os

import pytest

from reprise_agent.gpu import room
from reprise_agent.linux.memory_limits import memory_limits
from reprise_proto.errors import RepriseError
from testbed import cgroups, wait_until
from testbed.cgroups import joining

pytestmark = pytest.mark.gpu

LIMIT = 160 << 20
BIG = "--megabytes=200"


@pytest.fixture
def limit():
    """The limit of a real memory cgroup."""
    name = f"reprise-gpu-{os.getpid()}"
    files = [
        group / limit
        for group in cgroups.create(name, "job").values()
        for limit in ("memory.limit_in_bytes", "memory.max")
    ]
    (file,) = (file for file in files if file.exists())
    file.write_text(str(LIMIT))
    yield file
    wait_until(lambda: cgroups.remove(name))


@pytest.mark.parametrize("pid_offset", [0, 1 << 23], ids=["host", "container"])
def test_too_little_room_is_refused_with_the_mem_to_ask_for(
    limit, start, node, gpus_on, pid_offset
):
    node.fault("nvml", "pid-offset", pid_offset)
    job, gpus = start(node, BIG, prefix=joining([limit.parent])), gpus_on(node)
    (early,) = gpus.obstacles(job.pids())
    with pytest.raises(RepriseError) as late, job.suspended(gpus):
        pass
    for error in (early, late.value):
        assert error.what.startswith(f"rank0 (pid {job.pid_of('rank0')}) needs 354 MB")
        assert "--mem=1G" in error.cure
    assert "checkpoint" not in [call.name for call in node.calls()]
    job.advance(2)


def test_a_site_may_raise_the_limit_for_a_while(limit, start, node, gpus_on, undisturbed):
    inside = joining([limit.parent])
    job = start(node, BIG, prefix=inside)
    gpus = gpus_on(node, prefix=inside, may_raise_memory=True)
    assert gpus.obstacles(job.pids()) == []
    entries = []
    with job.suspended(gpus, entries.append):
        assert int(limit.read_text()) > LIMIT + (200 << 20)
    assert int(limit.read_text()) == LIMIT

    limit.write_text(str(4 * LIMIT))
    gpus.thaw(entries[-1])
    assert int(limit.read_text()) == LIMIT

    state = job.evict(gpus, node)
    assert int(limit.read_text()) == LIMIT
    with pytest.raises(RepriseError, match="--mem=1G"):
        job.restore(gpus_on(node, prefix=inside), node, state, {})
    with gpus.restoring(state, {}):
        assert int(limit.read_text()) > LIMIT + (200 << 20)
    assert int(limit.read_text()) == LIMIT
    job.restore(gpus, node, state, {})
    assert job.finish() == undisturbed(BIG)


def test_the_node_itself_may_be_too_small():
    assert "this node has" in room.shortage("the job", 1 << 50, [], may_raise=True).what


@pytest.fixture
def version_2(tmp_path):
    """The limits of a step in a job on a node, as files of cgroup v2."""
    files = {
        "proc/7/cgroup": "0::/slurm/job/step\n",
        "proc/self/mountinfo": f"30 20 0:26 / {tmp_path}/groups rw - cgroup2 cgroup2 rw\n",
    }
    for group, size in (("slurm", 64 << 30), ("slurm/job", 8 << 30), ("slurm/job/step", "max")):
        files[f"groups/{group}/memory.max"] = f"{size}\n"
        files[f"groups/{group}/memory.current"] = f"{7 << 30}\n"
        files[f"groups/{group}/memory.stat"] = f"active_file {1 << 30}\ninactive_file {3 << 30}\n"
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    return memory_limits(7, tmp_path / "proc")


def test_the_page_cache_counts_as_room(version_2, monkeypatch):
    monkeypatch.setattr(room, "available_memory", lambda: 1 << 40)
    assert room.shortage("the job", 5 << 30, version_2, may_raise=False) is None
    assert "--mem=9G" in room.shortage("the job", 6 << 30, version_2, may_raise=False).cure


def test_a_limit_shared_with_other_jobs_is_never_raised(version_2):
    assert [limit.file.parent.name for limit in room.own_limits(version_2)] == ["job"]
    assert "limit of 68.7 GB" in room.shortage("the job", 62 << 30, version_2, may_raise=True).what


def test_a_limit_is_not_lowered_onto_the_job(version_2):
    file = version_2[0].file
    assert room.lower_limits({str(file): 1 << 30, "/gone/memory.max": 1}) == {str(file): 1 << 30}
    assert int(file.read_text()) == 8 << 30

"""The pods of an Indexed Job stop and continue as one."""

import os

import pytest

from tests.desk import WORKLOADS
from tests.kubernetes.space import BUSYBOX, ON_CLUSTER, job
from tests.kubernetes.trainee import exit_code, reach, release, working

pytestmark = [*ON_CLUSTER, pytest.mark.multinode]

TRAIN = """
import os, time, torch
from torch import distributed, nn
distributed.init_process_group("gloo")
rank = distributed.get_rank()
torch.manual_seed(rank)
model = nn.parallel.DistributedDataParallel(nn.Linear(64, 1))
optimizer, losses = torch.optim.Adam(model.parameters()), []
for stage in range(3):
    for _ in range(20):
        loss = model(torch.randn(8, 64)).square().mean()
        optimizer.zero_grad(), loss.backward(), optimizer.step()
        losses.append(loss.item())
    if rank == 0:  # The other waits for it in the middle of its next step.
        print("stage", stage, flush=True)
        while stage < 2 and not (os.path.exists(f"go-{stage}") or "ALONE" in os.environ):
            time.sleep(0.1)
if rank == 0:
    print("result", sum(losses), model.module.weight.sum().item())
"""
FIRST = "job-name=train,batch.kubernetes.io/job-completion-index=0"


def torchrun(*options, **variables):
    """No image here has PyTorch, so the pod borrows the node's."""
    folders = [path for path in ("/usr", "/lib", "/lib64", str(WORKLOADS)) if os.path.exists(path)]
    borrowed = {f"node-{number}": folder for number, folder in enumerate(folders)}
    variables |= {"TMPDIR": "/work", "USER": "trainer", "OMP_NUM_THREADS": "1"}
    rank = ["--no-python", f"{WORKLOADS}/bin/python", "-c", TRAIN]
    spec = working(
        [f"{WORKLOADS}/bin/torchrun", *options, *rank],
        image=BUSYBOX,
        env=[{"name": name, "value": value} for name, value in variables.items()],
        volumeMounts=[{"name": n, "mountPath": p, "readOnly": True} for n, p in borrowed.items()],
    )
    spec["volumes"] += [{"name": n, "hostPath": {"path": p}} for n, p in borrowed.items()]
    return spec | {"subdomain": "ranks", "terminationGracePeriodSeconds": 120}


def result(space, pod):
    assert exit_code(space, pod) == 0
    return next(line for line in space.logs(pod).splitlines() if line.startswith("result"))


@pytest.mark.slow
def test_torchrun_on_two_pods_is_evicted_twice_and_ends_as_if_it_never_was(cluster, new_space):
    space = new_space("privileged")
    plain = torchrun("--nproc-per-node=2", "--master-addr=127.0.0.1", ALONE="1")
    space.create(job("plain", plain, labelled=False))
    ranks = ("--nnodes=2", "--node-rank=$(JOB_COMPLETION_INDEX)", "--master-addr=train-0.ranks")
    counts = {"completionMode": "Indexed", "completions": 2, "parallelism": 2}
    annotations = {"part": "$(JOB_COMPLETION_INDEX)/2", "every": "never"}
    space.create(job("train", torchrun(*ranks), annotations=annotations, **counts))
    firsts = [reach(space, "stage 0", FIRST)]
    for stage in range(2):
        reach(space, f"stage {stage}", FIRST, but=firsts[:-1])
        evicted = space.running(FIRST.replace("=0", f"={1 - stage}"))
        cluster.cordon(evicted["spec"]["nodeName"], True)
        space.evict(evicted)
        firsts.append(reach(space, "continuing", FIRST, but=firsts))
        cluster.cordon(evicted["spec"]["nodeName"], False)
        release(space, firsts[-1], stage)
    assert result(space, firsts[-1]) == result(space, reach(space, "result", "job-name=plain"))
    assert "stage 0" not in space.logs(firsts[-1])
    status = space.ended("train")["status"]
    assert (status.get("succeeded"), status.get("failed", 0)) == (2, 0)

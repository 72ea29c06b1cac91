"""What a workload means without the label, it means with it."""

import pytest

from testbed import wait_until
from testbed.kubernetes import images
from testbed.kubernetes.images import Image
from tests.kubernetes.space import BUSYBOX, ON_CLUSTER, holds, job
from tests.kubernetes.test_evict_containers import RIGHTS, as_root, image_with, moved
from tests.kubernetes.together import outcomes, together  # noqa: F401
from tests.kubernetes.trainee import (
    delete,
    exit_code,
    finish,
    lone_pod,
    now,
    reach,
    release,
    script,
    working,
)

pytestmark = [*ON_CLUSTER, pytest.mark.slow]


@together()
def test_an_images_own_entrypoint_runs_with_the_args_or_else_its_cmd(space):
    text = script('echo "given $1"; pause 0')["containers"][0]["command"][2].replace("$$", "$")
    layers, name = images.busybox().layers, f"localhost/{space.name}:1"
    space.cluster.load(Image(name, layers, ["sh", "-c", text, "sh"], cmd=["its own"]))
    space.create(job("plain", working(None, image=name)))
    space.create(job("args", working(None, image=name, args=["a b"])))
    reach(space, "given its own", "job-name=plain")
    first = reach(space, "at 0", "job-name=args")
    assert "given a b" in first["log"].splitlines()
    space.evict(first)
    release(space, second := reach(space, "continuing", but=[first]), 0)
    finish(space, first, second)


def assert_probed(space, adapt):
    check = f"{RIGHTS}kill -0 $(cat pid) && rights >seen.new && mv seen.new seen"
    # A startup probe would give the first pod time too, but hide this one during the restore.
    lives = '[ "$HOSTNAME" = first ] && [ ! -s pid ] || kill -0 $$(cat pid)'
    alive = {"exec": {"command": ["sh", "-c", lives]}, "failureThreshold": 2}
    ready = {"exec": {"command": ["sh", "-c", check.replace("$", "$$")]}}
    pace = {"periodSeconds": 2, "timeoutSeconds": 30, "initialDelaySeconds": 2}
    text = (
        "for n in $(seq 200); do /bin/true; done; sleep 900 & echo $! >pid; pause 0; kill $!; wait"
    )
    probes = {"livenessProbe": alive | pace, "readinessProbe": ready | pace}
    _, second = moved(space, adapt(script(f"{text}; pause 1", image=BUSYBOX, **probes)))
    for _ in range(3):
        space.exec(second, "rm", "-f", "seen")
        seen = wait_until(lambda: space.exec(second, "sh", "-c", "cat seen; :"), 120, "a probe")
    assert seen.splitlines() == space.exec(second, "sh", "-c", f"{RIGHTS}rights").splitlines()
    assert holds(now(space, second), "Ready")
    release(space, second, 0)
    assert exit_code(space, second) == 128 + 15


@together()
def test_a_probe_finds_a_restored_job_by_its_pid_file_and_has_a_fresh_probes_rights(space):
    assert_probed(space, lambda spec: spec)


@together("baseline")
def test_so_does_one_that_is_root(space):
    assert_probed(space, as_root)


@together("baseline")
def test_owners_attributes_and_added_hosts_travel(space):
    def fill(root):
        (root / "app").mkdir()
        (root / "app/old").touch()

    text = """
        set -e; mkdir /data; touch /data/new /work/own; ln -s new /data/link
        chown -hR 123:456 /app /data /work/own; chmod 4750 /data/new; chmod 750 /app
        python3 -c 'import os; os.setxattr("/data/new", "user.etag", b"v1")'
        echo 192.0.2.7 licences >>/etc/hosts
        list() {
            stat -c '%n %u %g %a' /app /app/* /data /data/* /work/own; grep -c licences /etc/hosts
            python3 -c 'import os; print(os.getxattr("/data/new", "user.etag"))'
        }
        list >/work/before; pause 0; list | diff /work/before -; pause 1; list | diff /work/before -
    """
    spec = as_root(script(text, image=image_with(space, fill, base=images.python())))
    first, second = moved(space, spec)
    release(space, second, 0)
    delete(space, reach(space, "at 1"))
    space.create(lone_pod("third", spec))
    release(space, third := reach(space, "continuing", but=[second]), 1)
    finish(space, first, third)


@together()
def test_the_last_pods_log_has_the_earlier_ones_once(space):
    space.create(job("train", script("for n in 0 1 2 3; do pause $n; done", image=BUSYBOX)))
    pods = [reach(space, "at 0")]
    for stage in range(3):
        space.evict(pods[-1])
        release(space, reach(space, "continuing", but=pods), stage)
        pods.append(reach(space, f"at {stage + 1}", but=pods))
    lines = space.whole_log(pods[-1]).splitlines()
    assert [line for line in lines if line[-4:-1] == "at "] == [
        *(f"reprise: earlier: at {stage}" for stage in range(3)),
        "at 3",
    ]
    assert "is over" not in "".join(lines)


@together()
def test_a_retry_continues_from_the_last_checkpoint(space):
    text = "pause 0; [ ! -e /work/fail ] || exit 1"
    space.create(job("train", script(text, image=BUSYBOX), backoffLimit=1))
    first = reach(space, "at 0")
    space.exec(first, "/.reprise/bin/reprise", "checkpoint", "mine")
    space.exec(first, "touch", "fail", "go-0")
    assert exit_code(space, first) == 1
    release(space, second := reach(space, "continuing", but=[first]), 0)
    finish(space, first, second)
    assert space.ended("train")["status"]["failed"] == 1


@together()
def test_a_job_that_cannot_be_saved_gets_its_sigterm_and_hears_why_by_its_own_pid(space):
    text = """
import os, signal, sys
signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
ends = os.pipe2(os.O_DIRECT)
print("pid", os.getpid(), flush=True)
signal.pause()
"""
    held = lone_pod("first", working(["python3", "-c", text]), terminationGracePeriodSeconds=600)
    held["metadata"]["finalizers"] = ["example.com/logs"]
    space.create(held)
    try:
        pod = reach(space, "cannot be checkpointed as it is")
        assert f"({pod['log'].splitlines()[0]})" in pod["log"]
        space.evict(pod)
        assert exit_code(space, pod) == 7
    finally:
        space.api.patch(space.path("pods", "first"), {"metadata": {"finalizers": None}})


@together()
def test_fresh_credentials_stay_and_the_store_shows_no_secret(space):
    marker = {"name": "PASSWORD", "value": f"marker-{space.name}"}
    mounts = [{"name": "creds", "mountPath": "/creds"}]
    spec = script("pause 0; cat /creds/*", image=BUSYBOX, volumeMounts=mounts, env=[marker])
    spec["volumes"].append({"name": "creds", "emptyDir": {"medium": "Memory"}})
    main = spec["containers"][0]
    login = main | {"name": "login", "command": ["sh", "-c", "echo init $HOSTNAME >/creds/init"]}
    serve = "echo side $HOSTNAME >/creds/side; trap exit TERM; sleep 900 & wait"
    side = main | {"name": "side", "restartPolicy": "Always", "command": ["sh", "-c", serve]}
    first, second = moved(space, spec | {"initContainers": [login, side]})
    stored = [f for f in space.cluster.store.glob(f"*/{space.name}.*/*/*") if f.is_file()]
    assert any(file.parent.name == "packs" for file in stored)
    assert not any(b"marker-" in file.read_bytes() for file in stored)
    release(space, second, 0)
    assert {"init second", "side second"} <= {*finish(space, first, second).splitlines()}


@together()
def test_another_user_id_under_the_same_name_is_refused(space):
    space.create(lone_pod("first", spec := script("pause 0", image=BUSYBOX)))
    delete(space, reach(space, "at 0"))
    spec["securityContext"]["runAsUser"] = 1001
    second = space.create(lone_pod("second", spec))
    assert exit_code(space, second) == 125
    assert "runAsUser: 1000" in space.logs(second)

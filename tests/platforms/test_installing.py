"""`doctor`, `setup` and `agent init` where root is no guide to what a user can do."""

import contextlib
import json
import os
import signal
import socket
import subprocess
from pathlib import Path

import pytest

from reprise_agent.criu.features import kernel_features
from reprise_agent.criu.install.locate import find_criu
from reprise_agent.criu.invocation import Toolkit, invoked
from reprise_agent.criu.program import Criu
from reprise_agent.linux.credentials import User
from reprise_agent.linux.entry import Entry
from reprise_core.linux.processes import Process
from reprise_proto.errors import RepriseError
from testbed import wait_until
from testbed.users import USERS
from tests.desk import PATIENCE, REPRISE

SQUASHED = ["setpriv", "--bounding-set=-dac_override"]


def doctor(host, *words, prefix=(), user="root"):
    ended = host.run([*prefix, REPRISE, "doctor", "--json", *words], user=user, check=False)
    checks = {check["name"]: check for check in json.loads(ended.stdout)["checks"]}
    assert ended.returncode == any(check["status"] == "fail" for check in checks.values())
    return checks


@pytest.mark.parametrize(("user", "owner"), [("root", 65534), ("bob", USERS["bob"])])
def test_doctor_sends_a_users_job_through_the_agent_and_leaves_nothing(own_site, user, owner):
    host = own_site.add_host("a")
    checks = doctor(host, user=user)
    assert {check["status"] for check in checks.values()} == {"ok"}, checks
    assert "a spawn pool and an open deleted file" in checks["dump-restore"]["found"]
    assert f"owner={owner}" in host.agent.log.read_text().replace('": ', "=")
    assert [path for path in own_site.store.rglob("*") if path.name != str(owner)] == []
    assert list(host.path("/dev/shm").iterdir()) == []


@pytest.mark.slow
def test_a_node_on_which_only_the_agent_fails_does_not_pass(old_host):
    failed = {k: v for k, v in doctor(old_host).items() if v["status"] == "fail"}
    assert list(failed) == ["dump-restore"]
    assert "user nobody could not be checkpointed" in failed["dump-restore"]["found"]
    ended = old_host.run([REPRISE, "setup"], check=False)
    assert (ended.returncode, "could not be checkpointed" in ended.stderr) == (125, True)


@pytest.mark.slow
def test_the_store_is_judged_as_a_user_finds_it(own_site):
    host = own_site.add_host("a")
    os.chown(own_site.store, USERS["alice"], -1)
    own_site.store.chmod(0o755)
    checks = doctor(host, "--as-user=alice", prefix=SQUASHED)
    assert (checks["store"]["status"], checks["dump-restore"]["status"]) == ("ok", "ok")
    checks = doctor(host)
    assert (checks["store"]["status"], checks["dump-restore"]["status"]) == ("fail", "fail")
    assert "install -d -m 1777" in checks["store"]["cure"]
    own_site.store.chmod(0o777)
    assert "sticky bit" in doctor(host)["store"]["found"]
    for verb in ("doctor", "setup"):
        ended = host.run([REPRISE, verb, "--as-user=carol"], check=False)
        assert (ended.returncode, ended.stderr.count("\n")) == (125, 1)
        assert "no such user" in ended.stderr


def test_a_trial_whose_job_is_lost_leaves_no_semaphore(own_site):
    host = own_site.add_host("a")
    with host.popen([REPRISE, "doctor"], stdout=subprocess.DEVNULL) as running:
        wait_until(lambda: list(host.path("/dev/shm").glob("sem.doctor-*")), PATIENCE, "its pool")
        running.send_signal(signal.SIGSTOP)
        for pid in Process.find(running.pid).tree()[:0:-1]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        running.send_signal(signal.SIGCONT)
    assert list(host.path("/dev/shm").glob("sem.*")) == []


def test_init_writes_the_key_and_says_how_to_make_a_store_that_root_cannot(no_site):
    host, home = no_site.hosts["a"], no_site.home("bob")
    config = no_site.state / "squashed/reprise.toml"
    init = [*SQUASHED, REPRISE, "agent", "init", f"--config={config}", f"--store={home}/store"]
    ended = host.run(init, check=False)
    assert ended.returncode == 125
    assert f"install -d -m 1777 {home}/store" in ended.stderr
    key = config.with_name("site.key").read_bytes()
    host.run(["install", "-d", "-m", "1777", home / "store"])
    host.run(init)
    assert config.with_name("site.key").read_bytes() == key
    assert 'criu-version = "{}.{}"'.format(*find_criu().version) in config.read_text()


def test_the_kernel_is_probed_with_a_feature_that_criu_3_19_has(tmp_path):
    older = 'case "$*" in *pagemap_scan*) exit 1;; esac; exec "$@"'
    criu = Criu(("/bin/sh", "-c", older, "sh", *find_criu().command), tmp_path, (3, 19))
    assert kernel_features(criu, tmp_path)


def test_criu_never_probes_the_kernel_beside_a_job(tmp_path):
    toolkit = Toolkit(Criu(("/bin/false",), Path("/bin/false"), (9, 0)), tmp_path, tmp_path)
    with (
        pytest.raises(RepriseError, match="cannot learn what"),
        Entry(User.current()) as entry,
        invoked(toolkit, entry, "dump", []),
    ):
        pass


def test_systemd_hears_that_the_agent_is_ready_only_once_it_is(own_site):
    host = own_site.add_host("a")
    host.agent.stop()
    (door := host.path("/run/reprise/door")).unlink(missing_ok=True)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(address := str(own_site.state / "notify"))
        systemd.settimeout(PATIENCE)
        host.popen([REPRISE, "agent"], env={"NOTIFY_SOCKET": address})
        assert (systemd.recv(99), door.is_socket()) == (b"READY=1", True)

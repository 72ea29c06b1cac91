"""One lookup leaves a connection to SSSD, and its mapped caches, in a process."""

import os
from pathlib import Path

import pytest

from testbed import Site
from testbed.daemon import Daemon
from tests.desk import PYTHON, REPRISE

pytestmark = [pytest.mark.corpus, pytest.mark.slow]

SSSD = Path(os.environ.get("TESTBED_TOOLS", "/opt/reprise-test"), "sssd")

_CONFIGURE = """
mkdir -p /etc/sssd
install -m 600 /dev/stdin /etc/sssd/sssd.conf <<END
[sssd]
services = nss
domains = directory
[domain/directory]
id_provider = proxy
proxy_lib_name = files
auth_provider = none
END
printf '%s: files sss\\n' passwd group >/etc/nsswitch.conf
ls -d "$1"/lib/*-linux-gnu "$1"/usr/lib/*-linux-gnu >/etc/ld.so.conf.d/sssd.conf
ldconfig -X
"""

_MAKE_LOCAL_STATE = """
mkdir /run/upper /run/work
mount -t overlay -o lowerdir=/var/lib,upperdir=/run/upper,workdir=/run/work lib /var/lib
mkdir -p /var/lib/sss
mount -t tmpfs -o mode=755 tmpfs /var/lib/sss
cp -a "$1"/var/lib/sss /var/lib
"""

# Only the daemon sees the unpacked packages, and the accounts that stand for a directory's.
_SERVE = """
mount -t overlay -o "lowerdir=$1/usr:/usr" usr /usr
cp /etc/passwd /run/accounts
printf '%s\\n' carol:x:62001:100::/:/bin/sh dave:x:62002:100::/:/bin/sh >>/run/accounts
mount --bind /run/accounts /etc/passwd
exec sssd --interactive --logger=stderr
"""

_JOB = """
import os, pwd, time
open("starts", "a").write("x")
for stage, names in enumerate([["carol"], ["carol", "dave"], ["dave", "carol"]]):
    print("stage", stage, *(pwd.getpwnam(name).pw_uid for name in names), flush=True)
    while not (os.path.exists(f"go-{stage}") or os.path.exists("go")):
        time.sleep(0.01)
"""


@pytest.fixture(scope="module")
def site():
    """Each host has an SSSD of its own."""
    with Site(REPRISE) as site:
        site.add_host("a").run(["sh", "-ec", _CONFIGURE, "sh", SSSD])
        site.add_host("b")
        for host in site.hosts.values():
            _start_sssd(host, site.logs / f"{host.name}-sssd.log")
        yield site


def _start_sssd(host, log):
    host.run(["sh", "-ec", _MAKE_LOCAL_STATE, "sh", SSSD])
    command = ["unshare", "--mount", "sh", "-ec", _SERVE, "sh", SSSD]
    Daemon(
        lambda output: host.popen(command, stdout=output, stderr=output),
        lambda: host.run(["getent", "passwd", "alice", "--service=sss"], check=False).stdout,
        log,
    ).start()


def test_lookups_go_on_with_the_new_hosts_sssd(desk, elsewhere):
    job = [PYTHON, "-c", _JOB]
    running = desk.start(job).wait_for("stage 0")
    assert "/var/lib/sss/mc/passwd" in desk.shell("cat /proc/[0-9]*/maps", check=False).stdout
    running.evict()
    for stage, at in enumerate([elsewhere, desk]):
        desk.write(f"go-{stage}")
        at.start(job).wait_for(f"stage {stage + 1}").evict()
    elsewhere.finish(job)
    assert desk.read("out") == "stage 0 62001\nstage 1 62001 62002\nstage 2 62002 62001\n"
    assert desk.read("starts") == "x"

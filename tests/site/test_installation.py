"""The site is what it claims to be, and the manual's steps make it work."""

import json

from tests.site.job import MARKS

pytestmark = MARKS


def test_it_is_a_stock_debian_with_no_way_out(vms):
    node = vms.nodes[0]
    assert node.run("uname -r").stdout.startswith("6.1.")
    assert "apparmor" in node.read("/sys/kernel/security/lsm")
    assert node.run("findmnt -n -t cgroup,cgroup2 -o FSTYPE").stdout == "cgroup2\n"
    assert "Permission denied" in node.run("touch /shared/x /home/alice/x", check=False).stderr
    assert len(node.run("ip route").stdout.splitlines()) == 1
    assert vms.head.run("touch /tmp/x; srun -w n1 ls -A /tmp", "alice").stdout == ""


def test_a_user_proves_the_node(vms):
    """Root has done so on each as the site was installed."""
    checks = json.loads(vms.nodes[0].run("reprise doctor --json", "bob").stdout)["checks"]
    assert [check for check in checks if check["status"] != "ok"] == []
    found = {check["name"]: check["found"] for check in checks}
    assert found["dump-restore"].endswith("deleted file was stopped and continued as you")


def test_doctor_fails_a_node_on_which_only_root_could_be_saved(vms):
    node = vms.nodes[1]
    library = "$(echo /opt/reprise/venv/lib/*/site-packages/reprise_agent/criu/preloads/dump.so)"
    node.run(f"chmod o-r {library}")
    try:
        ended = node.run("reprise doctor", check=False)
        assert (ended.returncode, "failed to make AA policy dir" in ended.stdout) == (1, True)
    finally:
        node.run(f"chmod o+r {library}")


def test_init_says_how_to_make_a_store_that_root_cannot(vms):
    init = "reprise agent init --config /root/other/reprise.toml --store /shared/other"
    ended = vms.nodes[0].run(init, check=False)
    assert (ended.returncode, "install -d -m 1777 /shared/other" in ended.stderr) == (125, True)
    vms.nodes[0].run("test -s /root/other/site.key")


def test_the_shipped_drill_unit_passes(vms):
    vms.nodes[0].run("""
        cp /root/reprise/integration/systemd/reprise-drill@.service /etc/systemd/system/
        systemctl start reprise-drill@bob || { journalctl -u reprise-drill@bob; false; }
        grep -q 'failures="0"' /var/lib/reprise-drill/bob/junit.xml
    """)

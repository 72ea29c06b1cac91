"""Who did what, as a real agent writes it down."""

import json

import pytest

from reprise_agent.monitoring.audit import LONGEST_TEXT, AuditLog
from reprise_core.settings import Settings
from tests.desk import PRODUCT, REPRISE, stages
from tests.monitoring.scraping import Scrape, audit

pytestmark = pytest.mark.xdist_group("monitoring")
FORGERY = '"}}\r\n\u2028\x1b[2K\x85{"audit": "Remove", "who": {"uid": 0}, "outcome": "OK"}\n'
REMOVE = """
import contextlib, sys
from reprise_proto.client import Client
from reprise_proto.errors import RepriseError
from reprise_proto.v1.agent_pb2 import JobName, RemoveRequest

with Client("/run/reprise") as agent, contextlib.suppress(RepriseError):
    agent.call(agent.stub.Remove, RemoveRequest(job=JobName(name=sys.argv[1])))
"""


@pytest.fixture
def news(host):
    """The lines that have been written since the test began."""
    seen = len(audit(host))
    return lambda: audit(host)[seen:]


def test_a_jobs_life(desk, news):
    job, uid = [*stages(1), "hunter2"], desk.folder.stat().st_uid
    running = desk.start(job).wait_for("stage 0")
    shim = running.pid
    desk.checkpoint("--stop")
    running.expect(85)
    desk.finish(job)
    desk.reprise("rm", desk.name)
    lines = news()
    done = [(line["audit"], line["outcome"]) for line in lines]
    assert done[:3] == [("Register", "OK"), ("Checkpoint", "BEGUN"), ("checkpoint", "OK")]
    assert sorted(done[3:6]) == [("Checkpoint", "OK"), ("Release", "OK"), ("end", "OK")]
    later = ("Register", "restore", "Restore", "end", "Release", "Remove")
    assert done[6:] == [(action, "OK") for action in later]
    register, asked, carried_out = lines[:3]
    assert register["who"].items() >= {"by": "kernel", "uid": uid, "pid": shim}.items()
    assert asked["who"]["pid"] != shim
    assert asked["what"]["stop"]
    assert carried_out["who"] == {"by": "agent"}
    assert carried_out["what"]["operation_id"] == asked["what"]["operation_id"]
    assert carried_out["what"]["job"].items() >= {"owner": uid, "name": desk.name}.items()
    assert "hunter2" not in json.dumps(lines)


def test_a_denial_is_logged_and_a_look_at_ones_own_jobs_is_not(host, desk, news):
    desk.reprise("ls")
    desk.refused("ls", "--all-users")
    (denied,) = news()
    assert (denied["audit"], denied["outcome"]) == ("List", "PERMISSION_DENIED")
    assert denied["who"]["uid"] == desk.folder.stat().st_uid
    assert desk.run(["cat", "/var/log/reprise/audit.log"], check=False).returncode


def test_a_watch_of_every_user_names_owners_and_is_logged_once(host, desk, news):
    watcher = host.popen([REPRISE, "ls", "--watch", "--all-users"], stdout=-1)
    desk.started.append(watcher)
    watcher.stdout.readline()
    desk.start(stages(1))
    assert any(line.split()[:2] == ["alice", desk.name] for line in watcher.stdout)
    assert [line["audit"] for line in news()].count("List") == 1


def test_a_users_text_forges_nothing(desk, news):
    name = FORGERY + "x" * 1000
    desk.run([PRODUCT / "bin/python", "-c", REMOVE, name])
    (line,) = news()
    assert line["who"]["uid"] == desk.folder.stat().st_uid
    assert line["what"]["job"]["name"] == name[:LONGEST_TEXT] + "..."
    assert line["outcome"] != "OK"


def test_a_new_key_is_logged_with_the_login_behind_sudo(host, news):
    host.run(["sh", "-ec", "printf 4321 >/proc/self/loginuid; reprise agent rotate"])
    (line,) = news()
    assert (line["audit"], line["who"]["uid"], line["who"]["login_uid"]) == ("rotate", 0, 4321)


@pytest.mark.slow
def test_a_log_that_cannot_be_written_stops_no_job(host, desk, configure):
    configure('audit-log = "/dev/full"')
    desk.finish(stages(1))
    assert Scrape.of(host)("audit_failures_total") == 4
    said = [json.loads(line) for line in host.agent.log.read_text().splitlines()]
    kept = [json.loads(line["line"]) for line in said if line["event"] == "not audited"]
    assert [line["audit"] for line in kept] == ["start", "Register", "end", "Release"]


def test_rotation_and_a_torn_line_lose_no_later_one(tmp_path):
    path = tmp_path / "audit"
    log = AuditLog(Settings(audit_log=path))
    log.write("first", {}, {}, "OK")
    path.rename(tmp_path / "audit.1")
    path.write_text('{"time": "20')
    log.write("second", {}, {}, "OK")
    assert json.loads(path.read_text().splitlines()[1])["audit"] == "second"


def test_in_kubernetes_it_is_the_standard_output(capsys):
    AuditLog(Settings(kubernetes=True)).write("start", {}, {"name": FORGERY}, "OK")
    assert json.loads(capsys.readouterr().out)["what"] == {"name": FORGERY}

"""Who may call, and the administrator's verbs for that."""

import json
import shutil
import threading

import pytest

from reprise_agent.service.authority import Authority
from reprise_agent.service.certificates import load_credentials, withdrawn_serials
from reprise_core.settings import load_settings
from reprise_proto.errors import RepriseError
from reprise_proto.scheduler import Scheduler
from testbed import wait_until
from tests.api.centre import ALICE, PORT, TOOLS, refusal
from tests.desk import PATIENCE

pytestmark = pytest.mark.xdist_group("api")
ACTING = ("SetJobDeadline", "CheckpointJob", "Drain", "Undrain")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_viewer_may_only_look(centre):
    folder = centre.site.state / "a viewer's"
    centre.admin("certify", "dashboard", folder, "--role", "Viewer")
    assert (folder / "tls.key").stat().st_mode & 0o077 == 0
    with centre.client(folder) as node:
        assert (node.jobs().node, node.victims()) == ("a", [])
        with refusal("NOT_FOUND"):
            node.fit(ALICE, "none", store=f"{centre.site.store}/")
        with refusal("PERMISSION_DENIED", "needs the role operator"):
            node.fit(ALICE, "none", store="/another")
    for method in ACTING:
        assert "PermissionDenied" in centre.call(method, {}, certificates=folder, check=False)


def test_no_other_certificate_gets_in(centre, tmp_path):
    foreign = centre.site.state / "foreign"
    Authority.create(tmp_path / "other").issue("sched", "operator", [], 3600, foreign)
    shutil.copy(centre.operator / "ca.crt", foreign)
    expired = centre.certify("expired", "operator", seconds=-60)
    for folder in (foreign, expired, centre.site.config / "tls"):
        with centre.client(folder) as node, refusal("UNAVAILABLE", "from one authority"):
            node.jobs(timeout=0.5)
    for flag in ("-plaintext", f"-cacert={centre.operator}/ca.crt"):
        argv = [TOOLS / "grpcurl", "-connect-timeout=0.5", flag, f"a:{PORT}", "list"]
        tried = centre.a.run(argv, check=False)
        assert (tried.returncode, tried.stdout) == (1, "")


def test_a_client_checks_the_nodes_name(centre):
    with Scheduler.remote(centre.port(), centre.operator, "b") as node, refusal("UNAVAILABLE"):
        node.jobs(timeout=0.5)
    with refusal("INVALID_ARGUMENT", "names no port"):
        Scheduler.remote("a", centre.operator)


def test_a_withdrawal_holds_at_once_also_for_a_watcher(centre):
    folder = centre.certify("leaver", "operator")
    with centre.client(folder) as node:
        events, said = node.events(node.jobs().cursor), []

        def watch():
            with pytest.raises(RepriseError) as caught:
                list(events)
            said.append(caught.value.what)

        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        assert "Copy /etc/reprise/tls/ca.crl" in centre.admin("withdraw", "leaver").stdout
        with refusal("UNAUTHENTICATED", "withdrawn"):
            node.jobs()
        watcher.join(PATIENCE)
        assert said == ['the certificate of "leaver" has been withdrawn.']
    listing = centre.grpcurl(f"a:{PORT}", "list", certificates=folder, check=False)
    assert "withdrawn" in listing.stderr
    with centre.client(centre.certify("leaver", "operator")) as node:
        assert node.jobs().node == "a"
    issued = json.loads(centre.admin("certificates", "--json").stdout)["certificates"]
    assert sorted(c["state"] for c in issued if c["name"] == "leaver") == ["valid", "withdrawn"]


def test_a_damaged_list_of_withdrawals_lets_nobody_in(centre, node):
    listed = centre.site.config / "tls/ca.crl"
    whole = listed.read_bytes()
    listed.write_bytes(whole[:100])
    try:
        with refusal("FAILED_PRECONDITION", r"ca\.crl is not"):
            node.jobs()
    finally:
        listed.write_bytes(whole)


@pytest.mark.slow
def test_a_certificate_ends_on_a_connection_that_is_open(centre):
    with centre.client(centre.certify("brief", "viewer", seconds=5)) as node:
        cursor = node.jobs().cursor
        with refusal("UNAUTHENTICATED", "expired"):
            list(node.events(cursor))


def test_a_node_takes_a_new_certificate_without_a_restart(centre):
    own = centre.site.config / "tls"
    centre.authority.issue("a", "node", ["127.0.0.1", "*.cluster.test"], 3600, own)
    for name in (None, "n7.cluster.test"):
        with Scheduler.remote(centre.port(), centre.operator, name) as node:
            assert node.jobs().node == "a"
    key = (own / "tls.key").read_bytes()
    shutil.copy(centre.operator / "tls.key", own)
    try:
        assert centre.call("ListJobs", {})["node"] == "a"
        assert "is not the key of" in centre.a.agent.log.read_text()
    finally:
        (own / "tls.key").write_bytes(key)


def test_init_again_changes_nothing_and_makes_no_second_authority(centre):
    before = contents(centre.site.config)
    assert json.loads(centre.admin("init", "--json").stdout)["authority"]
    assert contents(centre.site.config) == before
    given = centre.site.state / "another-node"
    centre.authority.issue("n2", "node", [], 3600, given / "tls")
    again = centre.admin("init", "--json", "--config", given / "reprise.toml")
    assert json.loads(again.stdout)["authority"] is None
    assert load_credentials(given / "tls").facts.name == "n2"


def test_the_port_is_closed_unless_configured(site):
    assert (site.config / "tls/tls.crt").exists()
    host = site.hosts["a"]
    own, sockets = f"pid={host.pid_of(host.agent.process)},", host.run(["ss", "-Hltnp"]).stdout
    addresses = {line.split()[3] for line in sockets.splitlines() if own in line}
    assert addresses <= {"127.0.0.1:9464"}  # For metrics, if the other host has not taken it.


@pytest.mark.slow
def test_an_agent_that_cannot_listen_says_why(new_centre):
    centre = new_centre()
    other = centre.site.state / "second"
    shutil.copytree(centre.site.config, other)
    with (other / "reprise.toml").open("a") as config:
        config.write('runtime-dir = "/run/second"\n')

    def refused():
        done = centre.admin("--config", other / "reprise.toml", check=False)
        assert (done.returncode, "Traceback" in done.stderr) == (125, False)
        return done.stderr

    assert "the port is taken" in refused()
    (other / "tls/tls.crt").unlink()
    assert "tls.crt is missing" in refused()
    wait_until(lambda: centre.call("ListJobs", {}), PATIENCE, "the first agent")


@pytest.fixture
def authority(tmp_path):
    return Authority.create(tmp_path / "authority")


@pytest.mark.parametrize(
    ("name", "role", "aliases", "message"),
    [
        ("", "viewer", [], "not one line"),
        ("x" * 65, "viewer", [], "64 bytes"),
        ("a\nb", "operator", [], "not one line"),
        ("sched", "operator", ["n1"], "--alias is for"),
        ("n1:790", "node", [], "neither a host name"),
        ("n1", "node", ["n1,n2"], "neither a host name"),
    ],
)
def test_a_bad_name_is_refused(authority, tmp_path, name, role, aliases, message):
    with pytest.raises(RepriseError, match=message):
        authority.issue(name, role, aliases, 60, tmp_path / "out")
    assert not authority.issued()


def test_a_name_stays_text_and_gives_no_role(authority, tmp_path):
    name = "é,OU=reprise-operator/.."
    facts = authority.issue(name, "viewer", [], 60, tmp_path / "out")
    assert (facts.name, facts.role) == (name, "viewer")
    assert authority.issued() == [facts]


def test_only_its_own_holders_certificate_is_replaced(authority, tmp_path):
    authority.issue("n1", "node", [], 60, tmp_path / "tls")
    before = contents(tmp_path)
    for name, role, folder in [
        ("n2", "node", "tls"),
        ("n1", "viewer", "tls"),
        ("n1", "node", "authority"),
    ]:
        with pytest.raises(RepriseError, match=r"holds the certificate of|own folder"):
            authority.issue(name, role, [], 60, tmp_path / folder)
    assert contents(tmp_path) == before


def test_one_of_a_names_certificates_is_withdrawn_by_its_serial(authority, tmp_path):
    old, new = (authority.issue("sched", "operator", [], 60, tmp_path / "out") for _ in "12")
    assert authority.withdraw(old.serial.upper()) == [old]
    assert withdrawn_serials(authority.folder) == {old.serial}
    authority.withdraw("sched")
    authority.issue("n1", "node", [], 60, tmp_path / "tls")
    assert withdrawn_serials(tmp_path / "tls") == {old.serial, new.serial}
    for name in ("n1", "nobody", ""):
        with refusal("NOT_FOUND"):
            authority.withdraw(name)


def test_certificates_that_others_can_change_are_not_obeyed(authority, tmp_path):
    authority.issue("n1", "node", [], 60, tmp_path / "tls")
    for path in (tmp_path / "tls", tmp_path / "tls/ca.crt", tmp_path / "tls/tls.key"):
        mode = path.stat().st_mode
        path.chmod(mode | 0o020)
        with pytest.raises(RepriseError, match="chmod"):
            load_credentials(tmp_path / "tls")
        path.chmod(mode)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        (" 10.0.0.5:790 ", "10.0.0.5:790"),
        ("[::]:0790", "[::]:790"),
        *((bad, None) for bad in (790, ":790", "n1:790", "10.0.0.5", "::1:790", "0.0.0.0:0")),
        *((bad, None) for bad in ("10.0.0.256:790", "0.0.0.0:65536", "https://0.0.0.0:790", True)),
    ],
)
def test_the_address_to_listen_on(tmp_path, typed, meant):
    (config := tmp_path / "reprise.toml").write_text(f"api-listen = {json.dumps(typed)}")
    if meant:
        assert load_settings(config).api_listen == meant
    else:
        with refusal("INVALID_ARGUMENT", "api-listen in"):
            load_settings(config)

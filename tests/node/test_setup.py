"""`reprise setup`, against the machine's real apt mirror and real CRIUs."""

import io
import json
import os
import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from reprise_agent.criu.install import debian, locate
from reprise_agent.criu.install.prefix import current_build, installed, is_intact, new_build
from reprise_agent.criu.install.setup import set_up
from reprise_agent.criu.install.trial import prove
from reprise_agent.criu.install.version import series, why_too_old
from reprise_agent.criu.program import Criu
from reprise_agent.doctor.checks import examine
from reprise_cli.setup import setup
from reprise_core.settings import Settings
from reprise_proto.errors import RepriseError
from tests.desk import REPRISE

NOBODY = 65534

pytestmark = pytest.mark.xdist_group("setup")  # One download serves them all.


def run_setup(**options):
    return set_up(Settings(**options), print)


@pytest.fixture(scope="module")
def downloaded(tmp_path_factory):
    """A first setup, with a strict umask and an apt that has never been updated."""
    folder = tmp_path_factory.mktemp("download")
    (folder / "lists").mkdir()
    (folder / "apt.conf").write_text(f'Dir::State::Lists "{folder}/lists";\n')
    umask = os.umask(0o077)
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(locate, "system_criu", lambda: None)
            patch.setenv("APT_CONFIG", str(folder / "apt.conf"))
            outcome = run_setup(prefix=folder / "new/it's here", export=folder / "criu.tar.gz")
    finally:
        os.umask(umask)
    return outcome, folder / "criu.tar.gz"


@pytest.fixture
def export(downloaded):
    return downloaded[1]


@pytest.fixture
def prefix(tmp_path, export):
    run_setup(prefix=tmp_path / "prefix", source=export)
    return tmp_path / "prefix"


def test_a_download_is_proven_and_readable_by_all(downloaded):
    outcome, _ = downloaded
    assert (outcome.action, outcome.proven) == ("downloaded", True)
    assert outcome.criu == locate.find_criu(outcome.criu.home)
    home = outcome.criu.home
    for path in (home.parent, home, *home.rglob("*")):
        assert path.stat().st_mode & 0o777 in (0o644, 0o755), path


@pytest.mark.slow
def test_a_second_setup_needs_no_mirror(prefix, tmp_path):
    app = typer.Typer()
    app.command()(setup)
    result = CliRunner().invoke(app, ["--prefix", str(prefix), "--mirror", str(tmp_path), "--json"])
    report = json.loads(result.stdout)
    assert (report["action"], report["proven"]) == ("kept", True)
    assert examine(Settings(prefix=prefix, store=tmp_path))["dump-restore"].status == "ok"


def test_a_prefix_can_be_moved(prefix, tmp_path):
    prove(locate.find_criu(prefix.rename(tmp_path / "moved")))


def test_importing_again_mends_only_what_is_damaged(prefix, export):
    assert run_setup(prefix=prefix, source=export).action == "kept"
    (current_build(prefix) / "criu").write_bytes(b"")
    assert run_setup(prefix=prefix, source=export).action == "imported"
    assert is_intact(prefix)


def test_a_good_system_criu_is_kept(downloaded, tmp_path, monkeypatch):
    good = downloaded[0].criu
    system = Criu(good.command, Path(good.command[-1]), good.version)
    monkeypatch.setattr(locate, "system_criu", lambda: system)
    assert run_setup(prefix=tmp_path / "unused").criu == system
    assert not (tmp_path / "unused").exists()


@pytest.mark.slow
def test_debian_12s_criu_is_passed_over(tmp_path, monkeypatch):
    with new_build(tmp_path / "old") as build:
        debian.fetch(build, None, print, suite="bookworm")
    old = installed(tmp_path / "old")
    assert old.version == (3, 17, 1)
    monkeypatch.setattr(locate, "system_criu", lambda: old)
    with pytest.raises(RepriseError, match=r"(?s)3\.17\.1.*reprise setup"):
        locate.find_criu(None)
    with pytest.raises(RepriseError, match="failed to dump"):
        prove(old)


def test_a_new_system_criu_that_fails_its_trial_is_replaced(tmp_path, monkeypatch):
    broken = Criu(("/bin/false",), Path("/bin/false"), (9, 0))
    monkeypatch.setattr(locate, "system_criu", lambda: broken)
    with pytest.raises(RepriseError, match=r"(?s)cannot get CRIU from.*--mirror"):
        run_setup(prefix=tmp_path / "prefix", mirror=tmp_path / "no-mirror")
    assert list((tmp_path / "prefix").iterdir()) == []


@pytest.mark.parametrize(
    ("criu", "kernel", "usable"),
    [((3, 18), (5, 14), False), ((3, 19), (6, 15), True), ((4, 1, 1), (6, 16), False)],
)
def test_the_oldest_usable_criu_depends_on_the_kernel(criu, kernel, usable):
    assert (why_too_old(criu, kernel) is None) == usable


def test_a_hung_criu_is_given_up():
    with pytest.raises(RepriseError, match="hung"):
        prove(Criu(("/bin/sh", "-c", "sleep 600"), Path("/bin/sh"), (9, 0)), timeout=1)


def test_an_unsigned_mirror_is_refused(tmp_path):
    (tmp_path / "dists/forky").mkdir(parents=True)
    (tmp_path / "dists/forky/Release").write_text("Suite: forky\nComponents: main\n")
    with pytest.raises(RepriseError, match="not signed"):
        run_setup(prefix=tmp_path / "prefix", mirror=tmp_path)


def as_ordinary_user(home, *arguments):
    """The JSON report of the installed command, on a machine with no site."""
    os.chown(home, NOBODY, NOBODY)
    output = subprocess.check_output(
        [REPRISE, *arguments, "--json"],
        cwd=home,
        env={"HOME": str(home), "PATH": "/usr/bin:/bin"},
        user=NOBODY,
        group=NOBODY,
        extra_groups=[],
    )
    return json.loads(output)


def test_an_ordinary_user_gets_a_prefix_of_their_own(export, open_folder):
    Path(shutil.copy(export, open_folder)).chmod(0o644)
    report = as_ordinary_user(open_folder, "setup", "--from", export.name)
    assert (report["home"], report["proven"]) == (f"{open_folder}/.local/share/reprise/criu", True)
    checks = {check["name"]: check for check in as_ordinary_user(open_folder, "doctor")["checks"]}
    assert report["home"] in checks["criu"]["found"]
    assert (checks["dump-restore"]["status"], checks["privileges"]["status"]) == ("ok", "warn")


@pytest.mark.slow
def test_an_ordinary_user_downloads_from_a_named_mirror(open_folder):
    options = ["--mirror", debian._machine_mirrors()[0], "--prefix", "own", "--export", "out"]
    report = as_ordinary_user(open_folder, "setup", *options)
    assert (report["action"], report["proven"]) == ("downloaded", True)
    assert run_setup(prefix=open_folder / "other", source=open_folder / "out").proven


@pytest.mark.slow
def test_root_is_told_of_a_prefix_that_users_cannot_enter(export, open_folder):
    command = [REPRISE, "setup", "--prefix", open_folder / "criu", "--from", export]
    told = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "closed" not in told.stderr
    assert "spawn pool and an open deleted file was stopped and continued as user" in told.stdout
    open_folder.chmod(0o700)
    told = subprocess.run(command, capture_output=True, text=True, check=True)
    assert f"{open_folder} is closed" in told.stderr
    assert "continued as root" in told.stdout


def test_a_site_keeps_to_one_series_of_criu(prefix, export, tmp_path):
    own = series(installed(prefix).version)
    assert run_setup(prefix=prefix, criu_version=own, mirror=tmp_path).action == "kept"
    with pytest.raises(RepriseError, match=r"(?s)criu-version is 3\.19.*--export"):
        run_setup(prefix=tmp_path / "new", source=export, criu_version="3.19")
    assert installed(tmp_path / "new") is None
    for pinned, status in ((own, "ok"), (None, "warn"), ("3.19", "fail")):
        settings = Settings(site=tmp_path / "site", prefix=prefix, criu_version=pinned)
        assert examine(settings)["criu-version"].status == status


def rewritten(export, change):
    """The export's bytes, after `change` has edited its table of names and contents."""
    with tarfile.open(export) as tar:
        files = {member.name: tar.extractfile(member).read() for member in tar}
    # Differing from the installed build makes setup read the archive to its end.
    files["criu.json"] = json.dumps(json.loads(files["criu.json"]) | {"version": [9, 9]}).encode()
    change(files)
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            if isinstance(content, str):
                member.type, member.linkname = tarfile.SYMTYPE, content
                tar.addfile(member)
            else:
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def edit_manifest(files, /, **fields):
    files["criu.json"] = json.dumps(json.loads(files["criu.json"]) | fields).encode()


def list_an_escape(files):
    edit_manifest(files, files=json.loads(files["criu.json"])["files"] | {"../escaped": ""})
    files["../escaped"] = b""


def test_a_bad_archive_is_named_and_changes_nothing(prefix, export, tmp_path):
    before = sorted(prefix.iterdir()), current_build(prefix)
    cases = [
        (b"not an archive", "damaged"),
        (rewritten(export, lambda files: None)[:3_000_000], "damaged"),
        (rewritten(export, lambda files: files.pop("criu.json")), "not made by"),
        (rewritten(export, lambda files: files.update(criu=b"other")), "altered"),
        (rewritten(export, lambda files: files.update(criu="elsewhere")), "not a plain file"),
        (rewritten(export, lambda files: files.update({"../escaped": b""})), "does not list"),
        (rewritten(export, list_an_escape), "not one that this version"),
        (rewritten(export, lambda files: edit_manifest(files, machine="vax")), "for vax"),
    ]
    for content, message in cases:
        (tmp_path / "bad").write_bytes(content)
        with pytest.raises(RepriseError, match=message):
            run_setup(prefix=prefix, source=tmp_path / "bad")
        assert (sorted(prefix.iterdir()), current_build(prefix)) == before
    assert is_intact(prefix)


def test_an_export_damaged_in_transit_is_refused(export, tmp_path):
    whole = export.read_bytes()
    for content in (whole[:100], whole[:-100_000], whole[:99_000] + bytes(999) + whole[99_999:]):
        (tmp_path / "bad").write_bytes(content)
        with pytest.raises(RepriseError, match="damaged"):
            run_setup(prefix=tmp_path / "new", source=tmp_path / "bad")
    assert installed(tmp_path / "new") is None


def test_bad_arguments_are_named(prefix, export, tmp_path):
    cases = [
        ({"source": tmp_path / "gone"}, "cannot read .*gone"),
        ({"export": tmp_path / "no/folder"}, "cannot export"),
        ({"export": tmp_path}, "not a plain file"),
        ({"source": export, "export": tmp_path / "out"}, "together"),
        ({"source": export, "prefix": export / "below"}, "cannot put CRIU in"),
        ({"source": export, "prefix": tmp_path / "a:b"}, "loader"),
        ({"mirror": "some where", "prefix": tmp_path / "new"}, "not a URL"),
    ]
    for options, message in cases:
        with pytest.raises(RepriseError, match=message):
            run_setup(**{"prefix": prefix, **options})

import os
import subprocess
import sys
from pathlib import Path

import pytest

from reprise_core import settings
from reprise_core.settings import load_settings, load_site_settings
from reprise_proto.errors import RepriseError


@pytest.fixture(autouse=True)
def bare_machine(tmp_path, monkeypatch):
    for variable in [v for v in os.environ if v.startswith(("REPRISE_", "XDG_"))]:
        monkeypatch.delenv(variable)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(settings, "SITE_FILE", tmp_path / "etc/reprise.toml")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def site(tmp_path):
    (tmp_path / "etc").mkdir()
    return settings.SITE_FILE


@pytest.fixture
def own(tmp_path):
    (tmp_path / ".config/reprise").mkdir(parents=True)
    return tmp_path / ".config/reprise/config.toml"


def test_defaults(tmp_path):
    loaded = load_settings(name=None)
    assert (loaded.site, loaded.grace, loaded.every) == (None, 30, None)
    assert loaded.key_file == tmp_path / ".config/reprise/key"
    assert loaded.store_location == str(tmp_path / ".local/state/reprise/store")


def test_each_source_overrides_the_one_before(site, own, monkeypatch):
    site.write_text("grace = 1")
    assert load_settings().grace == 1
    own.write_text('Grace = "2s"')
    monkeypatch.setenv("REPRISE_GRACE", "")
    monkeypatch.setenv("REPRISE_UNHEARD_OF", "1")
    assert load_settings().grace == 2
    monkeypatch.setenv("REPRISE_GRACE", "3")
    assert load_settings().grace == 3
    assert load_settings(grace="4s").grace == 4


def test_a_file_from_windows_with_any_spelling(own):
    own.write_bytes(b'\xef\xbb\xbfTIME-LIMIT = 01:30:00\r\nevery = "Auto"\r\njson = "yes"\r\n')
    loaded = load_settings(source="other")
    assert (loaded.time_limit, loaded.every) == (5400, "auto")
    assert (loaded.as_json, loaded.source) == (True, "other")


def test_an_address_is_taken_as_typed_but_not_with_a_port(site):
    site.write_text('http-address = " [::] "')
    assert load_settings().http_address == "::"
    site.write_text('http-address = "0.0.0.0:9464"')
    with pytest.raises(RepriseError, match=r"http-address in .* without a port"):
        load_settings()


def test_only_the_site_sets_the_agents_keys(site, own, monkeypatch):
    own.write_text('runtime-dir = "/mine"\nagent-wait = 5')
    monkeypatch.setenv("REPRISE_KEY", "/my.key")
    assert (load_settings().runtime_dir, load_settings().key) == (Path("/mine"), Path("/my.key"))
    site.write_text("")
    loaded = load_settings()
    assert (loaded.runtime_dir, loaded.agent_wait) == (Path("/run/reprise"), 5)
    assert loaded.key_file == site.with_name("site.key")


def test_paths_become_absolute_and_urls_stay(site, tmp_path):
    site.write_text('store = "images"')
    assert load_settings().store_location == str(tmp_path / "etc/images")
    assert load_settings(store="here").store_location == str(tmp_path / "here")
    assert load_settings(store="~/a b").store_location == str(tmp_path / "a b")
    assert load_settings(store="s3://bucket//x/").store_location == "s3://bucket//x/"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"time_limit": "0"}, "--time-limit cannot be '0'.*more than zero"),
        ({"every": "often"}, "--every cannot be 'often'.*never"),
        ({"max_bandwidth": "fast"}, "--max-bandwidth cannot be 'fast'"),
        ({"name": "a\nb"}, "--name.*printed"),
        ({"name": "é" * 41}, "--name.*80 bytes"),
        ({"store": ""}, "--store.*empty"),
    ],
)
def test_a_bad_flag_is_named(flags, message):
    with pytest.raises(RepriseError, match=message):
        load_settings(**flags)


@pytest.mark.parametrize("name", ["run\xa01", "\U0001f468\u200d\U0001f4bb", "it's a/b"])
def test_a_name_is_any_text_on_one_line(name):
    assert load_settings(name=name).name == name


def test_a_path_that_the_locale_cannot_spell_is_named(site):
    site.write_text('store = "/équipe"', encoding="utf-8")
    script = "from reprise_core.settings import load_settings; load_settings()"
    variables = {"LC_ALL": "C", "PYTHONUTF8": "0", "REPRISE_CONFIG": str(site)}
    result = subprocess.run([sys.executable, "-c", script], env=variables, capture_output=True)
    assert b"RepriseError: store in" in result.stderr


def test_a_bad_variable_is_named(monkeypatch):
    monkeypatch.setenv("REPRISE_JSON", "maybe")
    with pytest.raises(RepriseError, match="REPRISE_JSON cannot be 'maybe'"):
        load_settings()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"grace = true", "grace in .* cannot be True"),
        (b"grace = nan", "finite"),
        (b"time_limt = 5", "nearest known key is time-limit"),
        (b"time_limit = 5\ntime-limit = 6", "repeats"),
        (b"[reprise]\ngrace = 5", "flat"),
        (b"grace = 30s", "line 1"),
        ("# pasted\r\ngrace\xa0= 5".encode(), r"(?s)line 2.*'grace\\xa0= 5'"),
        (b'name = "unfinished', "not valid TOML"),
        ("grace = 5".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_bad_file_is_named(own, content, message):
    own.write_bytes(content)
    with pytest.raises(RepriseError, match=message) as caught:
        load_settings()
    assert str(own) in caught.value.what


def test_a_named_site_must_exist(monkeypatch):
    monkeypatch.setenv("REPRISE_CONFIG", "gone.toml")
    with pytest.raises(RepriseError, match=r"REPRISE_CONFIG names .*gone"):
        load_settings()
    with pytest.raises(RepriseError, match=r"--config names .*lost"):
        load_settings(Path("lost.toml"))


def test_the_daemon_obeys_only_a_file_of_roots(site, monkeypatch):
    with pytest.raises(RepriseError, match="reprise agent init"):
        load_site_settings()
    site.write_text("grace = 7")
    site.chmod(0o664)
    with pytest.raises(RepriseError, match="other than root"):
        load_site_settings()
    site.chmod(0o644)
    monkeypatch.setenv("REPRISE_GRACE", "9")
    if os.geteuid() == 0:
        assert load_site_settings().grace == 7
        os.chown(site, 65534, -1)
    with pytest.raises(RepriseError, match="other than root"):
        load_site_settings()

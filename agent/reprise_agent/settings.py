"""Every option, merged from flags, variables, the user's file and the site's file.

The sources are merged here rather than by pydantic-settings, which forgets where a value came
from. An error has to name that place, and a relative path depends on it.
"""

import datetime
import difflib
import os
import re
import tomllib
import unicodedata
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, PlainValidator, ValidationError

from reprise_agent import xdg
from reprise_proto.errors import Cause, RepriseError
from reprise_proto.units import parse_duration, parse_rate

SITE_FILE = Path("/etc/reprise/reprise.toml")

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://")
_LONGEST_NAME = 80


def _positive(parse: Callable[[str], float], value: object) -> float:
    # TOML reads an unquoted 01:30:00 as a time of day.
    if isinstance(value, bool) or not isinstance(value, str | int | float | datetime.time):
        raise ValueError("expected a number with its unit")
    amount = parse(str(value))
    if amount <= 0:
        raise ValueError("it must be more than zero")
    return amount


def _duration(value: object) -> float:
    return _positive(parse_duration, value)


def _rate(value: object) -> float:
    return _positive(parse_rate, value)


def _interval(value: object) -> float | str:
    word = str(value).strip().lower()
    if word in ("auto", "never"):
        return word
    try:
        return _duration(value)
    except ValueError as error:
        raise ValueError(f'{error} ("auto" and "never" are allowed too)') from None


def _text(value: object) -> str:
    if not isinstance(value, str | Path):
        raise ValueError("expected text in quotes")
    text = str(value)
    if not text.strip():
        raise ValueError("it is empty")
    if "\0" in text:
        raise ValueError("it contains a NUL character")
    return text


def _path(value: object) -> Path:
    return Path(_text(value))


def _name(value: object) -> str:
    name = _text(value)
    # Not isprintable(), which also refuses the joiners in emoji and in Persian words.
    if any(unicodedata.category(character) in ("Cc", "Cs", "Zl", "Zp") for character in name):
        raise ValueError("it contains a character that cannot be printed")
    if len(name.encode()) > _LONGEST_NAME:
        raise ValueError(f"it is longer than {_LONGEST_NAME} bytes")
    return name


def _switch(value: object) -> bool:
    word = str(value).strip().lower()
    if word in ("true", "t", "yes", "y", "on", "1"):
        return True
    if word in ("false", "f", "no", "n", "off", "0"):
        return False
    raise ValueError("expected true or false")


def _driver_version(value: object) -> str:
    version = str(value).strip()
    if not re.fullmatch(r"\d+(\.\d+)*", version):
        raise ValueError("expected a driver's version, such as 580.95.05")
    return version


Duration = Annotated[float, PlainValidator(_duration)]
Rate = Annotated[float, PlainValidator(_rate)]
Interval = Annotated[float | Literal["auto", "never"], PlainValidator(_interval)]
Text = Annotated[str, PlainValidator(_text)]
Name = Annotated[str, PlainValidator(_name)]
Location = Annotated[Path, PlainValidator(_path)]
DriverVersion = Annotated[str, PlainValidator(_driver_version)]
Switch = Annotated[bool, PlainValidator(_switch)]


class Settings(BaseModel):
    """Durations are seconds and rates are bytes per second."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: Name | None = None
    store: Text | None = None
    time_limit: Duration | None = None
    grace: Duration = 30.0
    every: Interval | None = None
    max_bandwidth: Rate | None = None
    fresh: Switch = False
    stop: Switch = False
    as_json: Switch = False
    io_uring: Switch = False
    agent_wait: Duration = 120.0
    stranded_by: DriverVersion | None = None

    mirror: Text | None = None
    export: Location | None = None
    source: Text | None = None
    prefix: Location | None = None

    runtime_dir: Location = Path("/run/reprise")
    key: Location | None = None
    heartbeat: Duration = 30.0
    cuda_checkpoint: Location | None = None
    gpu_memory_headroom: Switch = False

    site: Path | None = None
    """The site's file in force. Not an option."""

    @property
    def key_file(self) -> Path:
        if self.key is not None:
            return self.key
        return self.site.with_name("site.key") if self.site else xdg.config_folder() / "key"

    @property
    def store_location(self) -> str:
        """An absolute path or a URL."""
        return self.store or str(xdg.state_folder() / "store")


# "json" would shadow a method of the model, and "from" is a keyword.
_RENAMED = {"as_json": "json", "source": "from"}
_KEYS = {field: _RENAMED.get(field, field) for field in Settings.model_fields if field != "site"}
_FIELDS = {key: field for field, key in _KEYS.items()}
_PATHS = {"store", "export", "prefix", "runtime_dir", "key", "cuda_checkpoint"}
# Under a site nobody else may set these, or a shim could miss the node's real agent.
_AGENT_FIELDS = {"runtime_dir", "key", "heartbeat", "cuda_checkpoint", "gpu_memory_headroom"}


class _Given(NamedTuple):
    value: object
    origin: str
    folder: Path = Path()
    """What a relative path is relative to."""


def load_settings(config: Path | None = None, **flags: object) -> Settings:
    """The settings of one command. `flags` are raw values by field or key; None is not given."""
    site = _site_file(config)
    own_file = xdg.config_folder() / "config.toml"
    given = _from_file(own_file) if os.path.exists(own_file) else {}
    given |= _from_variables() | _from_flags(flags)
    if site is not None:
        given = _from_file(site) | {f: g for f, g in given.items() if f not in _AGENT_FIELDS}
    return _validate(given, site)


def load_site_settings(config: Path | None = None) -> Settings:
    """The daemon's settings: the site's file alone, which only root may be able to change."""
    site = _site_file(config)
    if site is None:
        raise RepriseError(
            f"there is no site configuration at {SITE_FILE}.",
            "Write one with `reprise agent init`, or name one with --config.",
            Cause.NOT_FOUND,
        )
    return _validate(_from_file(site, root_only=True), site)


def site_path(config: Path | None) -> Path:
    """Where the site's file is, or would be."""
    named = config or os.environ.get("REPRISE_CONFIG")
    return Path(os.path.expanduser(named)).absolute() if named else SITE_FILE


def store_from_flag(store: str) -> str:
    return _anchored(_Given(store, "--store"))


def _site_file(config: Path | None) -> Path | None:
    origin = "--config" if config else "REPRISE_CONFIG"
    named, path = config or os.environ.get(origin), site_path(config)
    try:
        path.stat()
    except (FileNotFoundError, NotADirectoryError):
        if not named:
            return None
        raise RepriseError(
            f"{origin} names {path}, which does not exist.",
            "Correct the path, or write the file with `reprise agent init`.",
            Cause.NOT_FOUND,
        ) from None
    except OSError:
        pass  # A site that cannot be read is still a site; reading it reports why.
    return path


def _from_flags(flags: Mapping[str, object]) -> dict[str, _Given]:
    fields = {_FIELDS.get(name.rstrip("_"), name): value for name, value in flags.items()}
    return {
        field: _Given(value, "--" + _KEYS[field].replace("_", "-"))
        for field, value in fields.items()
        if value is not None
    }


def _from_variables() -> dict[str, _Given]:
    variables = {field: f"REPRISE_{key.upper()}" for field, key in _KEYS.items()}
    return {
        field: _Given(os.environ[variable], variable)
        for field, variable in variables.items()
        if os.environ.get(variable, "").strip()
    }


def _from_file(path: Path, *, root_only: bool = False) -> dict[str, _Given]:
    given: dict[str, _Given] = {}
    for key, value in _read_toml(path, root_only).items():
        spelling = key.strip().lower().replace("-", "_")
        field = _FIELDS.get(spelling)
        if field is None:
            raise _unknown_key(path, key, spelling, value)
        if field in given:
            raise RepriseError(
                f"{key} repeats {given[field].origin}.", "Keep one of them.", Cause.INVALID_ARGUMENT
            )
        given[field] = _Given(value, f"{key} in {path}", path.parent)
    return given


def _read_toml(path: Path, root_only: bool) -> dict[str, object]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            status = os.fstat(file.fileno())
            if root_only and (status.st_uid != 0 or status.st_mode & 0o022):
                raise RepriseError(
                    f"{path} can be changed by someone other than root, and the agent obeys it.",
                    f"Run: chown root {path} && chmod go-w {path}",
                    Cause.PERMISSION_DENIED,
                )
            text = file.read()
        return tomllib.loads(text)
    except OSError as error:
        raise RepriseError(
            f"cannot read {path}: {error.strerror}.", "It must be a file that you can read."
        ) from None
    except UnicodeDecodeError:
        raise RepriseError(
            f"{path} is not UTF-8 text.", "Save it as UTF-8.", Cause.INVALID_ARGUMENT
        ) from None
    except tomllib.TOMLDecodeError as error:
        raise RepriseError(
            f"{path} is not valid TOML: {error}.{_offending_line(text, error)}",
            'Write one key a line, with text in straight quotes: grace = "30s"',
            Cause.INVALID_ARGUMENT,
        ) from None


def _offending_line(text: str, error: tomllib.TOMLDecodeError) -> str:
    """Quoted so that a pasted no-break space, which looks like any other, shows."""
    number = re.search(r"\(at line ([0-9]+),", str(error))
    return "\n" + repr(text.split("\n")[int(number[1]) - 1][:200]) if number else ""


def _unknown_key(path: Path, key: str, spelling: str, value: object) -> RepriseError:
    if isinstance(value, dict):
        what, cure = f"{path} has a section [{key}].", "Keys are flat: remove the heading."
    else:
        nearest = difflib.get_close_matches(spelling, _FIELDS, n=1, cutoff=0)[0]
        what = f"{path} has an unknown key: {key} = {value!r}."
        cure = f"The nearest known key is {nearest.replace('_', '-')}."
    return RepriseError(what, cure, Cause.INVALID_ARGUMENT)


def _validate(given: Mapping[str, _Given], site: Path | None) -> Settings:
    values = {field: _anchored(g) if field in _PATHS else g.value for field, g in given.items()}
    try:
        return Settings.model_validate({**values, "site": site})
    except ValidationError as error:
        first = error.errors()[0]
        reason = first["msg"].removeprefix("Value error, ")
        raise _bad_value(given[str(first["loc"][0])], reason) from None


def _anchored(given: _Given) -> str:
    """The absolute form of a path, which means the same to the agent as to whoever wrote it."""
    try:
        text = _text(given.value)
        if _URL.match(text):
            return text
        os.fsencode(text)
        path = os.path.expanduser(text)
        if path.startswith("~"):
            raise ValueError("that home folder is unknown")
        return str((given.folder / path).absolute())
    except UnicodeEncodeError:
        raise _bad_value(given, "this locale cannot spell it; use a UTF-8 one") from None
    except ValueError as error:
        raise _bad_value(given, str(error)) from None
    except FileNotFoundError:
        raise _bad_value(given, "it is relative to a folder that was deleted") from None


def _bad_value(given: _Given, reason: str) -> RepriseError:
    shown = repr(given.value) if isinstance(given.value, str) else given.value
    return RepriseError(
        f"{given.origin} cannot be {shown}: {reason}.", cause=Cause.INVALID_ARGUMENT
    )

"""Making a private build from Debian's signed packages. The only code that downloads CRIU.

apt runs with state of its own, in which nothing is installed. It therefore fetches every
library down to libc, and the machine's packages and package lists stay as they are.
"""

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

from reprise_agent.criu.install.build import EGRESS, LIBRARIES, LICENSES, PROGRAM, Manifest, command
from reprise_agent.criu.install.version import ask_version
from reprise_proto.errors import Cause, RepriseError

SUITE = "forky"
KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")

_DEBIAN_SUITE = re.compile(r"bullseye|bookworm|trixie|forky|duke|sid|(old|un)*stable|testing")
_COMMON_LICENSES = Path("/usr/share/common-licenses")  # A package's notice only refers to these.
_TIMEOUT = 900
_ELSEWHERE = (
    "Or run `reprise setup --export FILE` on a Debian machine with a network, "
    "and `reprise setup --from FILE` here."
)

# Read after the machine's configuration, whose proxies and credentials still apply. Its hooks
# must not run: they clean and refresh the system's caches.
_APT_CONFIGURATION = """\
#clear APT::Update::Pre-Invoke;
#clear APT::Update::Post-Invoke;
#clear APT::Update::Post-Invoke-Success;
#clear APT::Default-Release;
#clear APT::Architectures;
APT::Get::AllowUnauthenticated "false";
Acquire::AllowInsecureRepositories "false";
Acquire::AllowWeakRepositories "false";
Acquire::Languages "none";
Acquire::http::Timeout "30";
Acquire::https::Timeout "30";
Acquire::IndexTargets::deb::DEP-11::DefaultEnabled "false";
Acquire::IndexTargets::deb::Contents-deb::DefaultEnabled "false";
Acquire::IndexTargets::deb::CNF::DefaultEnabled "false";
Debug::NoLocking "true";
"""
_APT_PATHS = {
    "Dir::Etc::SourceList": "sources.list",
    "Dir::Etc::SourceParts": "empty",
    "Dir::Etc::Preferences": "nothing",
    "Dir::Etc::PreferencesParts": "empty",
    "Dir::State::Lists": "lists",
    "Dir::State::Status": "nothing",
    "Dir::State::extended_states": "extended_states",
    "Dir::Cache": "cache",
    "Dir::Cache::Archives": "packages",
    "Dir::Log": "cache",
}


class _CommandFailed(Exception):
    pass


def fetch(build: Path, mirror: str | None, say: Callable[[str], None], suite: str = SUITE) -> None:
    """Fill the empty folder `build` from `mirror`, or else from the machine's own."""
    if not (shutil.which("apt-get") and shutil.which("dpkg-deb")):
        raise RepriseError(
            "this machine has no suitable CRIU, and no apt to fetch one with.",
            f"Install CRIU 4.2 or later. {_ELSEWHERE}",
        )
    if not KEYRING.exists():
        raise RepriseError(
            f"Debian's signature cannot be checked without {KEYRING}.",
            f"Install the package debian-archive-keyring. {_ELSEWHERE}",
        )
    failures = []
    for address in [_address(mirror)] if mirror else _machine_mirrors():
        say(_without_passwords(f"fetching CRIU of Debian {suite} from {address}"))
        with tempfile.TemporaryDirectory(prefix="reprise-apt-") as folder:
            work = Path(folder)
            try:
                packages = _download(work, address, suite)
                for package in packages:
                    _run("dpkg-deb", "-x", str(package), str(work / "root"))
                _assemble(work / "root", build, _sources(packages, suite))
                return
            except _CommandFailed as failure:
                failures.append(f"cannot get CRIU from {address}:\n{failure}")
    raise RepriseError(
        _without_passwords("\n".join(failures)),
        f"Name a mirror that carries Debian {suite} with --mirror URL; if a key is unknown, "
        f"upgrade debian-archive-keyring.\n{_ELSEWHERE}",
        Cause.UNAVAILABLE,
    )


def _address(mirror: str) -> str:
    # With file: apt would leave the packages where they are.
    address = re.sub(r"^(file:|(?=/))", "copy:", mirror.strip())
    if not re.fullmatch(r"[a-z][a-z0-9+]*:/[^\s#]+", address):
        raise RepriseError(
            _without_passwords(f"the mirror {mirror!r} is not a URL or an absolute path."),
            "Give --mirror the address of the folder that holds dists/ and pool/.",
            Cause.INVALID_ARGUMENT,
        )
    return address


def _machine_mirrors() -> list[str]:
    """The sources that look like Debian's main archive. The signature decides if they are."""
    try:
        # Without release information this works before the first `apt-get update`.
        listing = _run(
            *("apt-get", "indextargets", "--no-release-info"),
            *("--format", "$(REPO_URI) $(RELEASE)", "Identifier: Packages", "Component: main"),
        )
    except _CommandFailed as failure:
        raise RepriseError(
            f"apt cannot list this machine's sources:\n{failure}",
            "Mend them, or name a Debian mirror with --mirror URL.",
        ) from None
    sources = (line.rpartition(" ") for line in listing.splitlines())
    mirrors = [_address(uri) for uri, _, suite in sources if _DEBIAN_SUITE.fullmatch(suite)]
    if not mirrors:
        raise RepriseError(
            "none of this machine's apt sources is a Debian mirror.",
            f"Name one with --mirror URL. {_ELSEWHERE}",
        )
    # Vendors' repositories borrow Debian's suite names, but seldom its folder's name.
    return sorted(dict.fromkeys(mirrors), key=lambda uri: not uri.rstrip("/").endswith("/debian"))


def _download(work: Path, address: str, suite: str) -> list[Path]:
    for name in ("empty", "cache", "lists", "lists/partial", "packages", "packages/partial"):
        (work / name).mkdir()
        (work / name).chmod(0o755)
    work.chmod(0o755)  # Under root, apt downloads as a user of its own.
    (work / "nothing").touch()
    (work / "sources.list").write_text(f"deb [signed-by={KEYRING}] {address} {suite} main\n")
    (work / "apt.conf").write_text(_APT_CONFIGURATION)
    apt = ["apt-get", "-qq", "-c", str(work / "apt.conf")]
    for option, name in _APT_PATHS.items():
        apt += ["-o", f"{option}={work / name}"]
    _run(*apt, "-o", "APT::Update::Error-Mode=any", "update")
    _run(*apt, "install", "--yes", "--download-only", "--no-install-recommends", PROGRAM, EGRESS)
    return sorted((work / "packages").glob("*.deb"))


def _sources(packages: list[Path], suite: str) -> str:
    """Whoever passes a build on must be able to say where its source code is."""
    show = ("dpkg-deb", "--show", "--showformat=${Package} ${Version}\n")
    heading = f"Unchanged files of these packages of Debian {suite}, which publishes their source:"
    return f"{heading}\n\n" + "".join(_run(*show, str(package)) for package in packages)


def _assemble(root: Path, build: Path, sources: str) -> None:
    """Keep the programs and what they link to, which is a fraction of what the packages hold."""
    folders = [*root.glob("usr/lib/*-linux-gnu*"), *root.glob("lib/*-linux-gnu*")]
    loader = next((path for folder in folders for path in folder.glob("ld*.so.[0-9]")), None)
    programs = [root / "usr/sbin" / PROGRAM, root / "usr/bin" / EGRESS]
    if loader is None or not all(map(Path.exists, programs)):
        raise _CommandFailed("the packages lack a program or its loader")
    search = ":".join(map(str, folders))
    listing = (str(loader), "--library-path", search, "--list")
    linked = "".join(_run(*listing, str(program)) for program in programs)
    libraries = {loader, *map(Path, re.findall(r"=> (/.*) \(0x", linked))}
    if strays := [str(path) for path in libraries if not path.is_relative_to(root)]:
        raise _CommandFailed(f"the packages lack {', '.join(strays)}")

    (build / LIBRARIES).mkdir()
    (build / LICENSES).mkdir()
    shutil.copy(programs[0], build / PROGRAM)
    for library in (*libraries, *programs[1:]):
        shutil.copy(library, build / LIBRARIES / library.name)
    for notice in root.glob("usr/share/doc/*/copyright"):
        shutil.copy(notice, build / LICENSES / notice.parent.name)
    for text in _COMMON_LICENSES.glob("*"):
        shutil.copy(text, build / LICENSES)
    (build / LICENSES / "SOURCES").write_text(sources)
    loader_name = f"{LIBRARIES}/{loader.name}"
    version = ask_version(command(build, loader_name))
    Manifest.describe(build, version, loader_name).write(build)


def _run(*arguments: str) -> str:
    environment = {name: value for name, value in os.environ.items() if not name.startswith("LD_")}
    try:
        result = subprocess.run(
            arguments,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            env=environment | {"LC_ALL": "C"},
            umask=0o022,
            timeout=_TIMEOUT,
        )
    except subprocess.TimeoutExpired:
        raise _CommandFailed(f"{arguments[0]} did not finish in {_TIMEOUT} s") from None
    except OSError as error:
        raise _CommandFailed(f"cannot run {arguments[0]}: {error.strerror}") from None
    if result.returncode:
        complaint = "\n".join(result.stderr.splitlines()[-5:])
        raise _CommandFailed(complaint or f"{arguments[0]} exited with {result.returncode}")
    return result.stdout


def _without_passwords(text: str) -> str:
    return re.sub(r"(?<=://)[^/\s]*@", "", text)

"""Lays out the files of Reprise's image, from the Python that runs this and its packages.

/.reprise is the payload that workloads get too. Its Python is linked to a loader and a libc inside
that folder, so it runs in any image, and an image's own libraries never reach it. The two parts
are separate layers because `runtime` seldom changes. Needs ldd, patchelf and `packaging`.
"""

import argparse
import compileall
import importlib.metadata
import importlib.util
import py_compile
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

PAYLOAD = Path("/.reprise")
AGENT_PACKAGES = Path("/opt/reprise/packages")
"""What only the agent and the controller import, and no pod needs a copy of."""

_ARCHIVE = PAYLOAD / "lib/modules.zip"
_AUTHORITIES = Path("/etc/ssl/certs/ca-certificates.crt")
_PRODUCT = ("proto", "core", "agent", "shim", "advisor", "cluster", "drill", "cli")
_AGENT_ONLY = re.compile(
    "cuda-.*|nvidia-.*|numpy|obstore|zstandard|cryptography|cffi|pycparser|prometheus-client"
    "|pyroute2|urllib3|ruamel-.*"
)
_UNUSED = shutil.ignore_patterns(
    *("__pycache__", "test", "config-*", "site-packages", "sitecustomize.py", "ensurepip"),
    *("idlelib", "lib2to3", "pydoc_data", "tkinter", "turtledemo", "_tkinter*", "_test*", "xx*"),
    *("_curses*", "readline*", "_dbm*", "_gdbm*", "nis.*", "_crypt.*"),
)
_FOR_THE_GPU_DRIVER = ("libdl.so.2", "libpthread.so.0", "librt.so.1")
_AS_IS = py_compile.PycInvalidationMode.UNCHECKED_HASH
_COMMAND = f"""#!{PAYLOAD}/bin/python
from reprise_cli.main import main

main()
"""


def dependencies() -> list[importlib.metadata.Distribution]:
    """All that the agent, the shim and the controller need, as it is installed here."""
    seen: set[tuple[str, str]] = set()
    wanted = [("reprise-agent", extra) for extra in ("gpu", "cloud", "kubernetes")]
    while wanted:
        name, extra = need = wanted.pop()
        if need not in seen:
            seen.add(need)
            for other in map(Requirement, importlib.metadata.requires(name) or ()):
                if not other.marker or other.marker.evaluate({"extra": extra}):
                    wanted += [(canonicalize_name(other.name), e) for e in ("", *other.extras)]
    names = {name for name, _ in seen} - {"reprise-agent"}
    return [importlib.metadata.distribution(name) for name in sorted(names)]


def add_runtime(root: Path) -> None:
    add_python(root, PAYLOAD, [_ARCHIVE, PAYLOAD / "packages", AGENT_PACKAGES])
    for package in dependencies():
        agent_only = _AGENT_ONLY.fullmatch(canonicalize_name(package.name))
        home = _within(root, AGENT_PACKAGES if agent_only else PAYLOAD / "packages")
        for file in package.files or ():
            if ".." not in file.parts and file.suffix != ".pyc":
                _copy(Path(file.locate()), home / file)
    _add_libraries(root, PAYLOAD, root.rglob("*.so*"))
    _archive(root)
    add_bytecode(root)
    _add_criu(root)
    _copy(_AUTHORITIES, _within(root, _AUTHORITIES))
    (root / "etc/passwd").write_text("root:x:0:0::/:\n")
    for scratch in (root / "tmp", root / "var/tmp"):
        scratch.mkdir(parents=True)
        scratch.chmod(0o1777)


def add_product(root: Path) -> None:
    payload = _within(root, PAYLOAD)
    for name in (f"reprise_{part}" for part in _PRODUCT):
        spec = importlib.util.find_spec(name)
        assert spec, name
        source = Path(spec.origin or "").parent
        shutil.copytree(
            source, payload / "packages" / name, ignore=shutil.ignore_patterns("__pycache__")
        )
    version = importlib.metadata.version("reprise-agent")
    metadata = payload / f"packages/reprise_agent-{version}.dist-info/METADATA"
    metadata.parent.mkdir()
    metadata.write_text(f"Metadata-Version: 2.1\nName: reprise-agent\nVersion: {version}\n")
    _copy(payload / "packages/reprise_agent/linux/reprise-native", payload / "bin/reprise")
    (payload / "bin/_reprise").write_text(_COMMAND)
    (payload / "bin/_reprise").chmod(0o755)
    add_bytecode(payload / "packages", root)


def add_python(root: Path, home: Path, modules: Sequence[Path] = ()) -> None:
    """An interpreter at `home`/bin/python that needs nothing outside `home`.

    `modules` is where it looks for them, if not in the standard library's folder.
    """
    program, library = _within(root, home / "bin/python"), home / "lib/python"
    search_path = (library / "lib-dynload", *(modules or [library]))
    _add_libraries(root, home, copy_python(program, search_path))
    loader = Path(_output("patchelf", "--print-interpreter", program).strip())
    _copy(loader, _within(root, home / "lib" / loader.name))
    for name in _FOR_THE_GPU_DRIVER:
        _copy(loader.resolve().with_name(name), _within(root, home / "lib" / name))
    _output("patchelf", "--set-interpreter", home / "lib" / loader.name, program)
    # Unlike a RUNPATH, an RPATH also holds for the modules that the program loads.
    _output("patchelf", "--force-rpath", "--set-rpath", home / "lib", program)


def copy_python(program: Path, search_path: Iterable[Path | str]) -> list[Path]:
    """With its standard library in ../lib/python. Returns its ELF files."""
    library = program.parents[1] / "lib/python"
    _copy(Path(sys.executable).resolve(), program)
    shutil.copytree(sysconfig.get_path("stdlib"), library, ignore=_UNUSED)
    # This file also makes Python ignore its variables and every site-packages.
    program.with_suffix("._pth").write_text("".join(f"{folder}\n" for folder in search_path))
    return [program, *library.rglob("*.so")]


def libraries_of(programs: Iterable[Path]) -> set[tuple[str, Path]]:
    """The names that they ask for, and where this machine has them."""
    listed = subprocess.run(["ldd", *programs], capture_output=True, text=True).stdout
    found = re.findall(r"(\S+) => (/\S+) \(", listed)
    return {(Path(name).name, Path(path)) for name, path in found}


def _add_libraries(root: Path, home: Path, programs: Iterable[Path]) -> None:
    for name, path in libraries_of(programs):
        if not path.is_relative_to(root):
            _copy(path, _within(root, home / "lib" / name))


def _archive(root: Path) -> None:
    """Each pod copies the payload as it starts, and half of its files would be these modules."""
    library, packages = _within(root, PAYLOAD / "lib/python"), _within(root, PAYLOAD / "packages")
    sources = [(library, file) for file in library.rglob("*.py")]
    sources += [(packages, file) for file in packages.glob("pygments/**/*.py")]
    with zipfile.ZipFile(_within(root, _ARCHIVE), "w") as archive:
        for home, source in sorted(sources):
            name = source.relative_to(home)
            py_compile.compile(str(source), str(source), str(name), True, invalidation_mode=_AS_IS)
            archive.writestr(zipfile.ZipInfo(f"{name}c"), source.read_bytes())
            source.unlink()
    _output("find", library, packages, "-type", "d", "-empty", "-delete")


def _add_criu(root: Path) -> None:
    setup = (Path(sysconfig.get_path("scripts"), "reprise"), "setup")
    with tempfile.TemporaryDirectory() as scratch:
        _output(*setup, "--export", f"{scratch}/criu.tar.gz")
        _output(*setup, "--from", f"{scratch}/criu.tar.gz", "--prefix", root / "opt/reprise/criu")


def add_bytecode(folder: Path, root: Path | None = None) -> None:
    """Pods cannot write the bytecode themselves, and copying it changes the files' times."""
    compileall.compile_dir(
        folder, quiet=2, invalidation_mode=_AS_IS, stripdir=str(root or folder), prependdir="/"
    )


def _within(root: Path, path: Path) -> Path:
    return root / path.relative_to("/")


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, target)


def _output(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["runtime", "product"])
    parser.add_argument("root", type=Path, help="a folder that stands for /")
    options = parser.parse_args()
    (add_runtime if options.part == "runtime" else add_product)(options.root.absolute())

"""The programs and settings that a command names, and those that they name in turn.

It reads text and runs nothing, so it misses a name that a script computes.
"""

import contextlib
import hashlib
import os
import re
import shutil
import stat
import string
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from reprise_core import xdg

_SHELL = (".sh", ".bash", ".sbatch", ".slurm")
_PROGRAMS = (*_SHELL, ".py", ".r", ".jl", ".m", ".pl", ".rb", ".js", ".lua", ".jar", ".java")
_SETTINGS = (".yaml", ".yml", ".toml", ".json", ".ini", ".cfg", ".conf", ".in", ".inp", ".mdp")
_SYSTEMS = ("/usr/bin/", "/usr/sbin/", "/usr/lib/", "/bin/", "/sbin/")
"""Packages own these, and each node has its own copies."""
_INSTALLED = ("site-packages", "dist-packages")
_COMMENT = re.compile(r"(?m)(?:^|\s)#.*")
_WORD = re.compile(r"""(?:\$\{\w+\}|[^\s"'`;|&<>(){}=,])+|>""")
_WRITTEN = re.compile(
    r">|tee|-o|-*[\w.-]*(out(put)?|log|save|results?)([_-]?(file|path|to))?", re.I
)
_IMPORT = re.compile(r"(?m)^\s*(?:from\s+([\w.]+)\s+)?import\s+(\([^)]*|.*)")
_LITERAL = re.compile(r"""["']([\w./-]+)["']""")
_WRITES = re.compile(r"""["'][wax][bt+]?["']|write|dump|save|to_json|^\s*#""")
_MOST_FILES, _MOST_WORDS = 1000, 5000
_LARGEST_TEXT, _LARGEST_READ = 1 << 20, 64 << 20


def digests(command: Sequence[str], variables: Mapping[str, str]) -> dict[str, bytes]:
    search = _Search(variables)
    # An argument may be a file's name with spaces, or a line for a shell.
    search.words([w for a in command for w in ([a] if os.path.exists(a) else _WORD.findall(a))])
    return search.found


class _Search:
    def __init__(self, variables: Mapping[str, str]) -> None:
        self.found: dict[str, bytes] = {}
        self._variables = variables
        searched = map(Path, filter(None, variables.get("PYTHONPATH", "").split(":")))
        self._folders = [*(folder for folder in searched if folder.name not in _INSTALLED), Path()]
        self._on_path: set[str] = set()
        stand_ins = str(xdg.scratch_folder(os.geteuid()))
        self._path = [f for f in os.get_exec_path(variables) if not f.startswith(stand_ins)]
        for folder in (f for f in self._path if not f"{f}/".startswith(_SYSTEMS)):
            with contextlib.suppress(OSError):
                self._on_path.update(os.listdir(folder))

    def words(self, words: Sequence[str]) -> None:
        for before, typed in zip(["", *words], words[:_MOST_WORDS], strict=False):
            word = os.path.expanduser(string.Template(typed).safe_substitute(self._variables))
            sourced = before in (".", "source")
            if before in ("cd", "pushd"):
                self._folders += filter(os.path.isdir, [self._folders[-1] / word])
            elif before == "-m":
                self._modules([word, f"{word}.__main__"], self._folders)
            elif word in self._on_path and word != "reprise":
                program = shutil.which(word, path=os.pathsep.join(self._path))
                self._file(Path(program or word), word)
            elif (sourced or "/" in word or "." in word) and not _WRITTEN.fullmatch(before):
                for folder in self._folders:
                    self._file(folder / word, sourced=sourced)

    def _file(self, path: Path, name: str = "", *, sourced: bool = False) -> None:
        with contextlib.suppress(OSError, ValueError):
            name, suffix, status = name or os.path.abspath(path), path.suffix.lower(), path.stat()
            name = name.removeprefix(os.getcwd() + "/")
            if name in self.found or len(self.found) >= _MOST_FILES:
                return
            if not stat.S_ISREG(status.st_mode) or os.path.realpath(path).startswith(_SYSTEMS):
                return
            known = sourced or suffix in _PROGRAMS + _SETTINGS
            if not (known or status.st_mode & stat.S_IXUSR):
                return
            with path.open("rb") as file:
                start = file.read(_LARGEST_TEXT)
                if not (known or start.startswith((b"#!", b"\x7fELF"))):
                    return  # Some file systems show every file as executable.
                file.seek(0)
                large = status.st_size > _LARGEST_READ
                stamp = b"%d %d" % (status.st_size, status.st_mtime)
                self.found[name] = stamp if large else hashlib.file_digest(file, "sha256").digest()
            first = start.partition(b"\n")[0] if start.startswith(b"#!") else b""
            if suffix == ".py" or b"python" in first:
                self._imports(os.fsdecode(start), path.parent)
            elif sourced or suffix in _SHELL or re.search(rb"sh\b", first):
                self.words(_WORD.findall(_COMMENT.sub("", os.fsdecode(start))))

    def _imports(self, text: str, folder: Path) -> None:
        if folder not in self._folders and not (folder / "__init__.py").exists():
            self._folders.append(folder)  # Python looks beside the script.
        for line in (line for line in text.splitlines() if not _WRITES.search(line)):
            for literal in _LITERAL.findall(line):
                places = [root / literal for root in (Path(), folder)]
                if "sys.path" in line:
                    self._folders += filter(os.path.isdir, places)
                elif literal.lower().endswith(_PROGRAMS + _SETTINGS):
                    for place in places:
                        self._file(place)
        for source, listed in _IMPORT.findall(text):
            package = source.lstrip(".")
            names = re.findall(r"(?:^|[,(])\s*([\w.]+)", listed)
            up = len(source) - len(package)
            roots = [folder.joinpath(*[".."] * (up - 1))] if up else self._folders
            self._modules([package, *(f"{package}.{name}" for name in names)], roots)

    def _modules(self, names: Sequence[str], roots: Sequence[Path]) -> None:
        for path in {p for root in roots for name in names for p in _places(root, name)}:
            self._file(path)


def _places(root: Path, module: str) -> Iterator[Path]:
    for step in filter(None, module.split(".")):
        yield root / f"{step}.py"
        if not os.path.isdir(root := root / step):
            return
        yield root / "__init__.py"

"""Packs Reprise, its dependencies, CRIU and `gpu_check` into one file that Python can run."""

import argparse
import platform
import shutil
import subprocess
import sys
import tempfile
import zipapp
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).parents[1]
BIN = Path(sys.executable).parent
LARGEST = 60 << 20
PYTHON = "3.12"
GLIBC = 28
"""The minor version of the oldest glibc that it installs on, which is also PyTorch's."""


def build(bundle):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "bundle")
        shutil.copytree(
            ROOT / "benchmarks/gpu_check", folder, ignore=shutil.ignore_patterns("__pycache__")
        )
        (folder / "python-version").write_text(PYTHON)
        locked = "--build-constraints=locks/build.txt"
        _run(BIN / "uv", "build", "--quiet", "--wheel", locked, "--out-dir", folder / "wheels")
        _download([*_requirements(), f"psutil=={version('psutil')}"], folder / "wheels")
        _run(BIN / "reprise", "setup", "--export", folder / "criu.tar.gz")
        packed = Path(scratch, "packed")
        zipapp.create_archive(folder, packed)
        if (size := packed.stat().st_size) >= LARGEST:
            sys.exit(f"The bundle would have {size / 2**20:.1f} MiB; {LARGEST >> 20} is the limit.")
        bundle.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(packed, bundle)
    print(f"Wrote {bundle}, {size / 2**20:.1f} MiB.")


def _requirements():
    """Resolved by uv, because pip would judge their markers by the Python that runs it."""
    target = f"--python-platform={platform.machine()}-manylinux_2_{GLIBC}"
    return _run(
        *(BIN / "uv", "pip", "compile", "--quiet", "pyproject.toml", "--extra=gpu"),
        *(f"--python-version={PYTHON}", target, "--only-binary=:all:"),
        *("--constraints=locks/packages.txt", "--no-header", "--no-annotate"),
    ).splitlines()


def _download(requirements, folder):
    """With pip itself, which a Debian or Ubuntu Python does not put in a new environment."""
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(5, GLIBC + 1))]
    _run(
        *(sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", folder),
        *(f"--python-version={PYTHON}", "--only-binary=:all:"),
        *(f"--platform={tag}_{platform.machine()}" for tag in tags),
        *("pip", *requirements),
    )


def _run(*argv):
    done = subprocess.run(argv, cwd=ROOT, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        sys.exit(f"`{Path(argv[0]).name} {argv[1]} {argv[2]}` exited with {done.returncode}.")
    return done.stdout


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    build(parser.parse_args().bundle)

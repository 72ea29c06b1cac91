"""What `make bundle` wrote, unpacked and then moved, on a system as old as Rocky and RHEL 8."""

import ast
import importlib
import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from importlib.metadata import version
from pathlib import Path

import pytest
from elftools.elf.elffile import ELFFile

from testbed import Cluster
from tests.install import drilling
from tests.screen.centre import Run, export
from tests.slurm.batch import STAGES, TOOLS, reprise_submit

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900), pytest.mark.xdist_group("bundle")]

CLONE = Path(__file__).parents[2]
VERSION = version("reprise-agent")
GLIBC = TOOLS / f"glibc-2.28/{platform.machine()}-conda-linux-gnu/sysroot/lib64"
PLACE = Path("/apps/moved here")
USER = 1234


@pytest.fixture(scope="module")
def root():
    """A whole system: glibc 2.28, two users, and the bundle."""
    with tempfile.TemporaryDirectory() as name:
        (root := Path(name)).chmod(0o755)
        for folder in ("apps", "dev", "etc", "mnt", "proc", "run", "sys", "tmp", "var/tmp"):
            (root / folder).mkdir(parents=True)
        for folder in ("tmp", "var/tmp"):
            (root / folder).chmod(0o1777)
        shutil.copytree(GLIBC, root / "lib64", symlinks=True)
        users = {0: "root", USER: "alice"}
        entries = (f"{user}:x:{uid}:{uid}::/home/{uid}:\n" for uid, user in users.items())
        (root / "etc/passwd").write_text("".join(entries))
        for uid in users:
            (root / f"home/{uid}").mkdir(parents=True)
            os.chown(root / f"home/{uid}", uid, uid)
        archive = CLONE / f"dist/reprise-{VERSION}-{platform.machine()}.tar.gz"
        subprocess.run(["tar", "-xf", archive, "-C", root], check=True)
        (root / f"reprise-{VERSION}").rename(root / PLACE.relative_to("/"))
        yield root


@pytest.fixture
def bundle(root):
    return root / PLACE.relative_to("/")


def attempt(root, uid, program, *words):
    """With no network."""
    apart = ("unshare", "--mount", "--net", "--pid", "--fork", "--kill-child")
    enter = (sys.executable, Path(__file__).with_name("bare_root.py"), root, str(uid))
    argv = [*apart, *enter, PLACE / "bin" / program, *words]
    return subprocess.run(argv, capture_output=True, text=True)


def within(*command):
    done = attempt(*command)
    assert done.returncode == 0, done.stderr + done.stdout
    return done.stdout


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file() and not path.is_symlink()]


def symbol_versions(paths):
    """What the ELF files need, as (file, library, version), and offer, as (library, version)."""
    needed, offered = set(), set()
    for path in paths:
        with path.open("rb") as file:
            if file.read(4) != b"\x7fELF":
                continue
            elf, name = ELFFile(file), path.name
            for dynamic in elf.iter_sections("SHT_DYNAMIC"):
                name = next((tag.soname for tag in dynamic.iter_tags("DT_SONAME")), name)
                needed |= {(path.name, tag.needed, "") for tag in dynamic.iter_tags("DT_NEEDED")}
            offered |= {(name, ""), (path.name, "")}
            for section in elf.iter_sections("SHT_GNU_verneed"):
                for library, versions in section.iter_versions():
                    needed |= {(path.name, library.name, each.name) for each in versions}
            for section in elf.iter_sections("SHT_GNU_verdef"):
                offered |= {(name, next(names).name) for _, names in section.iter_versions()}
    return needed, offered


def unmet(paths):
    needed, own = symbol_versions(paths)
    offered = own | symbol_versions(files_in(GLIBC))[1]
    assert needed
    return {need for need in needed if need[1:] not in offered}


def test_every_library_and_symbol_version_is_in_the_bundle_or_in_glibc_2_28(bundle):
    """Apart, because CRIU's own libc is newer, and nothing else may lean on it."""
    criu = files_in(bundle / "criu")
    assert unmet(criu) == set()
    assert unmet(set(files_in(bundle)) - set(criu)) == set()
    too_new = unmet([next(bundle.glob("criu/build-*/criu"))])
    assert ("criu", "libc.so.6", "GLIBC_2.34") in too_new


def test_every_compiled_module_loads(root):
    script = """if True:
        import ctypes, os, pathlib, sys
        print(os.confstr("CS_GNU_LIBC_VERSION"))
        for folder in sys.path:
            for file in pathlib.Path(folder).rglob("*.so"):
                if ".cpython" in file.name or ".abi3" in file.name:
                    print(ctypes.PyDLL(file)._name)
    """
    loaded = within(root, USER, "_python", "-c", script)
    assert loaded.startswith("glibc 2.28\n")
    assert all(name in loaded for name in ("cygrpc", "obstore", "polars", "cuda", "_ssl"))


def test_its_python_has_every_system_call_and_constant_that_reprise_names(root, bundle):
    """It was built against a far older glibc, and silently lacks what that did."""
    modules = {"errno", "fcntl", "mmap", "os", "resource", "select", "signal", "socket", "time"}
    named = {
        f"{node.value.id}.{node.attr}"
        for source in bundle.glob("packages/reprise_*/**/*.py")
        for node in ast.walk(ast.parse(source.read_text()))
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in modules
        if hasattr(importlib.import_module(node.value.id), node.attr)
    }
    assert "os.splice" in named
    within(root, USER, "_python", "-c", f"import {', '.join(modules)}; {'; '.join(named)}")


@pytest.mark.parametrize("uid", [0, USER], ids=["root", "rootless"])
def test_the_drill_passes(root, uid):
    drilling.assert_passes(partial(attempt, root, uid, "reprise"), PLACE / "bin/_python")


def test_it_screens(root):
    (root / "tmp/jobs.txt").write_text(export([Run("10", "TIMEOUT", nodes=2)]))
    found = within(root, USER, "reprise", "screen", "/tmp/jobs.txt", "--json", "--html", "a.html")
    assert json.loads(found)["timeout_node_hours"] == 2


def test_a_slurm_site_runs_from_it(bundle):
    with Cluster(reprise := bundle / "bin/reprise") as cluster:
        for node in cluster.nodes:
            node.run(["mount", "-t", "tmpfs", "tmpfs", "/opt/reprise"])
            node.agent.restart()
            assert str(bundle) in node.run([reprise, "setup"]).stdout
        # The stand-in for srun is the bundle's Python, and is checkpointed with the job.
        job = reprise_submit(cluster, f"srun {STAGES}", "--time=10", "--grace=20s")
        job.wait_for("stage 0").run_out_of_time()
        job.continued().finishes(restarts=1)


@pytest.mark.parametrize("start", ["lmod/lmod/lmod/init/bash", "environment-modules/init/bash"])
@pytest.mark.parametrize("linked", [False, True], ids=["in place", "linked"])
def test_the_module_loads(bundle, tmp_path, start, linked):
    moved = bundle.parents[1] / "plain"  # Neither module system takes a space in its paths.
    bundle.rename(moved)
    try:
        modules = moved / "modulefiles"
        if linked:
            (tmp_path / "reprise").mkdir()
            (tmp_path / "reprise" / VERSION).symlink_to(modules / "reprise" / VERSION)
        script = f"""source {TOOLS / start}; module use {tmp_path if linked else modules}
            module load reprise; reprise --version; type -P reprise python3
            module unload reprise; type -P reprise || echo gone"""
        variables = {"PATH": "/usr/bin:/bin", "HOME": str(tmp_path)}
        done = subprocess.run(["bash", "-c", script], env=variables, capture_output=True, text=True)
    finally:
        moved.rename(bundle)
    expected = [f"reprise {VERSION}", f"{moved}/bin/reprise", "/usr/bin/python3", "gone"]
    assert done.stdout.splitlines() == expected, done.stderr


def test_it_carries_its_licences(bundle):
    licenses = bundle / "licenses"
    assert "Apache License" in (bundle / "LICENSE").read_text()
    assert "GPL-2" in (licenses / "criu/criu").read_text()
    assert "GNU GENERAL PUBLIC LICENSE" in (licenses / "criu/GPL-2").read_text()
    assert "\ncriu 4." in (licenses / "criu/SOURCES").read_text()
    builds = (licenses / "conda/SOURCES").read_text().splitlines()
    names = {build.partition(":")[0].rsplit("-", 2)[0] for build in builds}
    assert {"python", "openssl", "libstdcxx"} <= names
    unlicensed = {name for name in names if not any(licenses.glob(f"conda/{name}/*"))}
    assert unlicensed <= {"libsqlite"}  # It is in the public domain.
    assert len([*licenses.glob("packages/*")]) == len([*bundle.glob("packages/*.dist-info")])
    assert any(licenses.glob("packages/reprise*/*musl"))


def test_it_names_no_folder_of_the_machine_that_built_it(bundle):
    search = ["grep", "-rlF", "-e", f"{CLONE}/", "-e", "/bundle/packages", bundle]
    found = subprocess.run(search, capture_output=True, text=True)
    assert (found.stdout, found.returncode) == ("", 1)

"""Builds what is not written by hand: the gRPC code, the native program and small libraries."""

import importlib.resources
import os
import platform
import subprocess
import sys
import tempfile
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

NATIVE = "agent/reprise_agent/linux/reprise-native"
PLUGINS = [f"agent/reprise_agent/criu/plugins/{name}.so" for name in ("leftovers", "waits")]
PRELOADS = "agent/reprise_agent/criu/preloads"
LOADED_INTO_CRIU = [
    "agent/reprise_agent/criu/confinement.so",
    *(f"{PRELOADS}/{name}.so" for name in ("detach", "mappings", "opening", "trial")),
]
DUMP = f"{PRELOADS}/dump.so"
# The undo log knows the system calls, and the C library's machine code, of this architecture alone.
UNDO_LOG = platform.machine() == "x86_64"
UNDO_LIBRARY = "core/reprise_core/linux/undo.so"
NCCL_GATE = "core/reprise_core/linux/nccl.so"
TRAP = f"{PRELOADS}/trap.so"
UNDO_SHARED = "calls changes contents names owned paths table text"
UNDO_RECORDER = f"{UNDO_SHARED} blake2s containers keeping log recorder roots start trap"
LOOPS = [f"agent/reprise_agent/image/{name}.so" for name in ("fingerprints", "planes")]


class Build(BuildHookInterface):
    def initialize(self, version, build_data):
        root = Path(self.root)
        generate_contract(root)
        build_data["artifacts"].append("proto/reprise_proto/v1/*_pb2*")
        if sys.platform != "linux":
            build_data["shared_scripts"] = {str(root / "native/reprise.py"): "reprise"}
            return
        compile_native(root)
        for library in (*PLUGINS, *LOADED_INTO_CRIU):
            compile_library(root, library, "-Os")
        compile_library(root, DUMP, "-Os", root / PRELOADS / "system_v.c")
        for library in LOOPS:
            compile_library(root, library, "-O3", "-nostdlib")
        if UNDO_LOG:
            compile_library(root, TRAP, "-Os")
            compile_undo_library(root)
            compile_gate(root)
            build_data["artifacts"] += [TRAP, UNDO_LIBRARY, NCCL_GATE]
        build_data["artifacts"] += [NATIVE, *PLUGINS, *LOADED_INTO_CRIU, DUMP, *LOOPS]
        build_data["shared_scripts"] = {str(root / NATIVE): "reprise"}
        musl = importlib.resources.files("ziglang") / "lib/libc/musl/COPYRIGHT"
        build_data["extra_metadata"] = {str(musl): "LICENSE.musl"}  # It is linked into NATIVE.
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-linux_{platform.machine()}"


def generate_contract(root):
    folder = root / "proto"
    sources = sorted(str(path.relative_to(folder)) for path in folder.rglob("*.proto"))
    protoc = [sys.executable, "-m", "grpc_tools.protoc", "-I."]
    outputs = ["--python_out=.", "--mypy_out=quiet:."]
    subprocess.run([*protoc, *outputs, *sources], cwd=folder, check=True)
    services = [name for name in sources if "\nservice " in (folder / name).read_text()]
    if services:
        outputs = ["--grpc_python_out=.", "--mypy_grpc_out=quiet:."]
        subprocess.run([*protoc, *outputs, *services], cwd=folder, check=True)


def undo_sources(root, names):
    return [root / f"native/undo/{name}.c" for name in names.split()]


def compile_native(root):
    fresh = root / f"{NATIVE}.{os.getpid()}"
    subprocess.run(
        [
            *(sys.executable, "-m", "ziglang", "cc", f"--target={platform.machine()}-linux-musl"),
            *("-static", "-s", "-Os", "-std=gnu2x", "-D_GNU_SOURCE", "-Wall", "-Wextra", "-Werror"),
            "-Wno-missing-field-initializers",
            *sorted((root / "native").glob("*.c")),
            *undo_sources(root, UNDO_RECORDER if UNDO_LOG else "absent"),
            *("-o", fresh),
        ],
        check=True,
    )
    fresh.replace(root / NATIVE)  # The old one may be running.


def compile_undo_library(root):
    """In two steps, since it takes glibc's headers and must link to nothing."""
    flags = "-O2 -fno-builtin -fvisibility=hidden -fno-stack-protector -fasynchronous-unwind-tables"
    sources = undo_sources(root, f"{UNDO_SHARED} cpu_time libc library programs")
    with tempfile.TemporaryDirectory() as folder:
        whole = Path(folder, "whole.c")
        whole.write_text("".join(f'#include "{source}"\n' for source in sources))
        compiled = whole.with_suffix(".o")
        compile_library(root, compiled, "-c", *flags.split(), source=whole)
        compile_library(root, UNDO_LIBRARY, "-nostdlib", source=compiled)


def compile_gate(root):
    """It is preloaded along with the undo log's library."""
    first, *others = sorted((root / "native/nccl").glob("*.c"))
    compile_library(root, NCCL_GATE, "-O2", "-fvisibility=hidden", *others, source=first)


def compile_library(root, library, *flags, source=None):
    fresh = (root / library).with_stem(f"{Path(library).stem}-{os.getpid()}")
    target = f"--target={platform.machine()}-linux-gnu.2.17"  # CRIU's glibc is at least that.
    subprocess.run(
        [
            *(sys.executable, "-m", "ziglang", "cc", target, "-fPIC", "-s", *flags),
            *([] if "-c" in flags else ["-shared"]),
            *("-std=gnu11", "-D_GNU_SOURCE", "-Wall", "-Werror"),
            source or (root / library).with_suffix(".c"),
            *("-o", fresh),
        ],
        check=True,
    )
    fresh.replace(root / library)

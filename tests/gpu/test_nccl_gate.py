"""The gate against the real NCCL's header, and the real PyTorch's symbols."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from reprise_agent.gpu.gate import State, find_gates
from reprise_agent.gpu.holders import find_holders
from reprise_core.linux.native import NCCL_GATE
from testbed import wait_until

pytestmark = [pytest.mark.gpu, pytest.mark.nccl]

REAL = Path(os.environ.get("TESTBED_TOOLS", "/opt/reprise-test"), "nccl")
ROOT = Path(__file__).parents[2]
HARMLESS = {
    "They ask, and wait for no peer": "GetVersion GetErrorString GetLastError CommCount "
    "CommCuDevice CommUserRank CommMemStats ResetDebugInit",
    "They concern this rank alone": "MemAlloc MemFree CommRegister CommDeregister "
    "RedOpCreatePreMulSum RedOpDestroy CommGetUniqueId",
    "They follow a call that is refused": "CommResume CommWindowDeregister WinGetUserPtr "
    "DevCommDestroy GetLsaMultimemDevicePointer GetPeerDevicePointer",
}


def wrapped():
    listing = subprocess.check_output(["nm", "--dynamic", "--defined-only", NCCL_GATE], text=True)
    return {line.split()[-1] for line in listing.splitlines()}


def unknown(names):
    harmless = {f"nccl{name}" for words in HARMLESS.values() for name in words.split()}
    assert "ncclAllReduce" in names
    return {name for name in names - wrapped() - harmless if not name.startswith("ncclParam")}


@pytest.mark.slow
def test_every_call_of_pytorch_is_followed_or_harmless():
    """A symbol that has a relocation is one that the loader lets the gate take."""
    relocated = set(re.findall(r"JUMP_SLOT +\w+ (\w+)", (REAL / "torch-relocations").read_text()))
    assert unknown({name for name in relocated if re.match("p?nccl", name)}) == set()
    (of_pytorch,) = (name for name in wrapped() if not name.startswith("nccl"))
    assert of_pytorch in relocated


@pytest.mark.slow
def test_every_call_of_nccl_is_followed_or_harmless():
    assert (
        unknown(set(re.findall(r"\b(nccl\w+)\((?!.*\\$)", (REAL / "nccl.h").read_text()))) == set()
    )


@pytest.mark.slow
def test_the_gate_and_the_stand_in_agree_with_the_real_header(tmp_path):
    for name in ("cuda_runtime.h", "cuda_fp16.h"):
        (tmp_path / name).write_text(
            "#include <stddef.h>\ntypedef struct CUstream_st *cudaStream_t;"
        )
    gate = [path for path in (ROOT / "native/nccl").glob("*.c") if path.name != "refused.c"]
    flags = ["-fsyntax-only", "-D_GNU_SOURCE", "-Wall", "-Werror", f"-include{REAL}/nccl.h"]
    folders = [f"-I{tmp_path}", f"-I{ROOT}/native/nccl"]
    subprocess.run(["gcc", *flags, *folders, *gate, ROOT / "tests/gpu/standin/nccl.c"], check=True)


WATCHDOG = """
import ctypes, sys
from nccl import Nccl
nccl = Nccl(0)
nccl.join(nccl.unique_id(), 0, 1)
ctypes.CDLL(sys.argv[1])
for _ in sys.stdin:
    print(getattr(ctypes.CDLL(None), sys.argv[2])(None, 0, 0) & 1, flush=True)
"""


def test_pytorch_finds_no_collective_too_old_until_well_after_a_cut(standin, node, tmp_path):
    (check,) = (name for name in wrapped() if "checkTimeout" in name)
    source, library = f"int {check}(void) {{ return 1; }}", tmp_path / "libtorch.so"
    subprocess.run(
        ["gcc", "-shared", "-xc", "-o", library, "-"], input=source, text=True, check=True
    )
    env = standin.env | {"LD_PRELOAD": str(NCCL_GATE), "PYTHONPATH": str(standin.folder)}
    argv = [*node.enter, sys.executable, "-c", WATCHDOG, library, check]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen(argv, env={"PATH": os.environ["PATH"], **env}, **pipes) as job:

        def times_out():
            job.stdin.write(b"\n")
            return job.stdout.readline() == b"1\n"

        assert times_out()
        (gate,) = find_gates(find_holders([job.pid]))
        gate.set_state(State.SEALED)
        assert not times_out()
        gate.set_state(State.OPEN)
        wait_until(times_out)
        gate.set_state(State.SEALED)
        gate._set("closed_ns", 0)  # As long ago as the node's boot.
        gate.set_state(State.OPEN)
        assert not times_out()

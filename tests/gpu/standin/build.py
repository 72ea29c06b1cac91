"""Compiling the stand-in."""

import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from tests.gpu.standin.node import DRIVER

_SOURCES = Path(__file__).parent
_GATE = _SOURCES.parents[2] / "native/nccl"
_GCC = ["gcc", "-O1", "-std=gnu11", "-D_GNU_SOURCE", "-Wall", "-Werror", "-fvisibility=hidden"]


@dataclass(frozen=True)
class Standin:
    folder: Path

    @property
    def env(self) -> dict[str, str]:
        """For a job or an agent. `reprise` keeps the first variable away from its own code."""
        return dict.fromkeys(("LD_LIBRARY_PATH", "REPRISE_LD_LIBRARY_PATH"), str(self.folder))

    @property
    def program(self) -> Path:
        return self.folder / "cuda-checkpoint"

    @property
    def job(self) -> Path:
        return self.folder / "job.py"


def build(folder: Path) -> Standin:
    """Fills `folder`, and lets every user read it."""

    def make(name: str, *inputs: str | Path) -> None:
        shared = ["-shared", "-fPIC", f"-Wl,-soname,{name}"] if ".so" in name else []
        argv = [*_GCC, *shared, "-o", folder / name, "node.c", *inputs, "-pthread", "-ldl"]
        subprocess.run(argv, cwd=_SOURCES, check=True)

    make("libcuda.so.1", "cuda.c", "control.c", "storage.c")
    (folder / "compat").mkdir()
    for place, version in ((folder / "compat", "590.44.01"), (folder, DRIVER)):
        shutil.copy(folder / "libcuda.so.1", place / f"libcuda.so.{version}")
        (place / "libcuda.so.1").unlink(missing_ok=True)
        (place / "libcuda.so.1").symlink_to(f"libcuda.so.{version}")
    make("libnccl.so.2", "nccl.c", "stream.c", f"-I{_GATE}", folder / "libcuda.so.1")
    make("libnvidia-ml.so.1", "nvml.c")
    make("cuda-checkpoint", "program.c", folder / "libcuda.so.1")
    for name in ("job.py", "ranks.py", "nccl.py", "torch_backend.py"):
        shutil.copy(_SOURCES / name, folder)
    for path in (folder, *folder.rglob("*")):
        path.chmod(0o755)
    return Standin(folder)

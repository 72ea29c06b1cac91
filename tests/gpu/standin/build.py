"""Compiling the stand-in."""

import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

_SOURCES = Path(__file__).parent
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

    make("libcuda.so.1", "cuda.c", "control.c")
    make("libnvidia-ml.so.1", "nvml.c")
    make("cuda-checkpoint", "program.c", folder / "libcuda.so.1")
    shutil.copy(_SOURCES / "job.py", folder)
    for path in (folder, *folder.iterdir()):
        path.chmod(0o755)
    return Standin(folder)

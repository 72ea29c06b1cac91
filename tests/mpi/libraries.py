"""The MPI libraries of the testbed, and a user's folder with programs that are built for each."""

import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from tests.slurm.batch import TOOLS, new_desk

PROGRAMS = Path(__file__).with_name("programs")
_COMPILERS = {"MPICH_CC": "gcc", "MPICH_FC": "gfortran", "OMPI_CC": "gcc", "OMPI_FC": "gfortran"}


@dataclass(frozen=True)
class Library:
    name: str
    prefix: Path
    type: str
    """What Slurm's own srun needs for it."""

    @property
    def python(self):
        return f"{self.prefix}/bin/python3"

    def build(self, folder):
        for wrapper, language in (("mpicc", "c"), ("mpif90", "f90")):
            source, program = PROGRAMS / f"world.{language}", folder / f"{self.name}-{language}"
            argv = [
                self.prefix / "bin" / wrapper,
                source,
                "-o",
                program,
                f"-Wl,-rpath,{self.prefix}/lib",
            ]
            subprocess.run(argv, env=os.environ | _COMPILERS, check=True)


OPEN_MPI_4 = Library("openmpi4", Path("/usr"), "pmix")
OPEN_MPI_5 = Library("openmpi5", TOOLS / "openmpi", "pmix")
MPICH = Library("mpich", TOOLS / "mpich", "pmi2")
LIBRARIES = (OPEN_MPI_4, OPEN_MPI_5, MPICH)


def desk_with(cluster, built):
    """`hidden` runs its arguments, so that nothing shows them to be an MPI program."""
    desk = new_desk(cluster)
    desk.env["OMPI_MCA_mpi_yield_when_idle"] = "1"
    desk.write("world.py", (PROGRAMS / "world.py").read_text())
    desk.write("hidden", '#!/bin/sh\n"$@"\nexit $?\n')
    for program in built.iterdir():
        shutil.copy(program, desk.folder)
    for name in ("hidden", *os.listdir(built)):
        (desk.folder / name).chmod(0o755)
    return desk


def result(size, near):
    """What `world` prints, if `near` of its ranks are on the first node."""
    return f"size {size} near {near} sum {sum(range(size + 1)) ** 2}\n"

"""What every rig needs, built once: the job, its right output, and an agent with the tripwire."""

import contextlib
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tests.desk import PRODUCT, REPRISE
from tests.gpu import standin

MOST_STAGES = 256
_HERE = Path(__file__).parent
_PACKAGES = f"lib/python{sys.version_info.major}.{sys.version_info.minor}/site-packages"


@dataclass(frozen=True)
class Kit:
    folder: Path
    driver_env: dict
    reprise: Path
    """The agents'."""

    def job(self, gpu):
        return self.folder / ("gpu-job" if gpu else "job")


@contextlib.contextmanager
def built(wired=True):
    with tempfile.TemporaryDirectory(prefix="reprise-faults-", dir="/var/tmp") as name:
        folder = Path(name)
        kit = Kit(folder, standin.build(folder).env, _wire(folder / "wired") if wired else REPRISE)
        for gpu, flag in ((False, "-static"), (True, "-DGPU")):
            gcc = ["gcc", "-O1", "-Wall", "-Werror", "-pthread", flag, "-o", kit.job(gpu)]
            subprocess.run([*gcc, _HERE / "job.c"], check=True)
        subprocess.run(["chmod", "-R", "a+rX", name], check=True)
        yield kit


def _wire(folder):
    """An environment that has all of the product's packages, and loads the tripwire."""
    packages, python = folder / _PACKAGES, folder / "bin/python"
    packages.mkdir(parents=True)
    python.parent.mkdir()
    python.symlink_to((PRODUCT / "bin/python").resolve())
    shutil.copy(PRODUCT / "pyvenv.cfg", folder)
    script = Path(shutil.copy(REPRISE.with_name("_reprise"), python.parent))
    script.write_text(f"#!{python}\n{script.read_text()}")
    for module in ("tripwire.py", "flaws.py"):
        shutil.copy(_HERE / module, packages)
    (packages / "wired.pth").write_text(
        f"import site; site.addsitedir({str(PRODUCT / _PACKAGES)!r})\n"
        "import tripwire; tripwire.install()\n"
    )
    return Path(shutil.copy(REPRISE, python.parent))

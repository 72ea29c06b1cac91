"""Slurm's own programs, behind their stand-ins."""

import re
import shutil
from collections.abc import Mapping

from reprise_proto.errors import RepriseError

_STAND_INS = re.compile(r".*/reprise-\d+/slurm-\w+/bin")
"""Also those of the job that submitted this one."""


def slurms_own(name: str, variables: Mapping[str, str]) -> str:
    folders = (f for f in variables.get("PATH", "").split(":") if not _STAND_INS.fullmatch(f))
    if program := shutil.which(name, path=":".join(folders)):
        return program
    raise RepriseError(f"Slurm's own {name} is not on the PATH.")

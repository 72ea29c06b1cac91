"""Which protocols a step's tasks are offered. A pure decision.

Every program gets the type that is named, as from Slurm. No more is offered to just any, since
libraries that merely find PMI_SIZE among their variables behave differently. But an MPI library
that is not offered its own protocol takes each task for a world of its own, in silence. So what is
visibly an MPI program gets both.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from reprise_shim.slurm.step import Step, unsupported

VARIABLE = "SLURM_MPI_TYPE"
DEFAULT = "_REPRISE_MPI_DEFAULT"
"""The site's MpiDefault, as it was when the script began."""

_SITES = "the site's MpiDefault"
_PMIX = re.compile(r"pmix(_v[0-9]+)?")


@dataclass(frozen=True)
class Offer:
    pmi: bool = False
    """PMI-1 and PMI-2."""

    pmix: bool = False
    needs_pmix: bool = False
    """Without a PMIx library, the step is refused."""


def offer(step: Step, variables: Mapping[str, str], tasks: int, *, visible: bool) -> Offer | None:
    """`visible` is whether its command is visibly an MPI program."""
    name, origin = _named(step, variables)
    if name == "pmi2":
        return Offer(pmi=True, pmix=visible)
    if _PMIX.fullmatch(name):
        meant = visible or origin != _SITES
        return Offer(pmi=visible, pmix=True, needs_pmix=meant and tasks > 1)
    if tasks == 1:
        return None
    if name != "none":
        raise unsupported(
            f"the MPI type {name}, from {origin},",
            "Use --mpi=pmix or --mpi=pmi2, or --mpi=none for a program without MPI. "
            "If Slurm has that type, you can submit with `reprise sbatch --notify`.",
        )
    return Offer(pmi=True, pmix=True) if visible and origin == _SITES else None


def _named(step: Step, variables: Mapping[str, str]) -> tuple[str, str]:
    """The type, and who names it."""
    names = (step.options.get("mpi"), variables.get(VARIABLE), variables.get(DEFAULT))
    for name, origin in zip(names, ("--mpi", VARIABLE, _SITES), strict=True):
        if name:
            return name.removeprefix("mpi/"), origin
    return "none", _SITES

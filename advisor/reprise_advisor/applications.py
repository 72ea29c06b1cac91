"""What a job's name says about its application."""

import polars as pl

_HASH = r"(^|[^0-9A-Za-z])(?:[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-)?[0-9a-f]{8,}($|[^0-9A-Za-z])"
_RUNS = r"#(?:[-_.:eT ]?-?#)+"
_TAIL = r"(?i)(?:[-_. ]*#|[-_. ](?:restart|resume|continued?|cont|retry|rerun|resub))+$"

_REMEMBERED = 100_000

_PROGRAMS = {
    "GROMACS": "gromacs|gmx|mdrun",
    "LAMMPS": "lammps|lmp",
    "NAMD": "namd",
    "Amber": "amber|pmemd",
    "VASP": "vasp",
    "CP2K": "cp2k",
    "Quantum ESPRESSO": r"espresso|pw\.x",
    "Gaussian": "g09|g16",
    "NWChem": "nwchem",
    "WRF": "wrf",
    "CESM": "cesm",
    "OpenFOAM": "openfoam|(?:simple|pimple|piso|inter)foam",
    "RELION": "relion",
    "IQ-TREE": "iq-?tree",
    "RAxML-NG": "raxml-ng",
    "MrBayes": "mrbayes",
    "Nextflow": "nextflow",
    "Snakemake": "snakemake",
}
"""These can continue from files of their own. Only its owner knows whether a job does."""

SAVES_ITSELF = pl.Enum(list(_PROGRAMS))
INTERACTIVE = (
    r"(?i)^(?:(?:ba|z|tc|c)?sh|s?interactive|salloc)$|jupyter|rstudio|vscode|sys/dashboard"
)


def application(names: pl.Expr) -> pl.Expr:
    """`run_017` and `run_018` are both `run`; `lr0.01_a` is `lr#_a`."""
    pattern = names.str.replace_all(_HASH, "${1}#${2}").str.replace_all("[0-9]+", "#")
    pattern = pattern.str.replace_all(_RUNS, "#")
    stem = pattern.str.replace(_TAIL, "")
    return pl.when(stem == "", names != "").then(pl.lit("(a number)")).otherwise(stem)


def known_program(names: pl.Series) -> pl.Series:
    """Null unless a word of the name is that of a program that can checkpoint itself."""

    def has(words: str) -> pl.Expr:
        return pl.first().str.contains(f"(?i)(?:^|[^a-z])(?:{words})(?:[^a-z]|$)")

    frame = names.to_frame()
    likely = frame.select(has("|".join(_PROGRAMS.values())).arg_true()).to_series()
    which = pl.coalesce(pl.when(has(words)).then(pl.lit(name)) for name, words in _PROGRAMS.items())
    found = pl.repeat(None, len(names), dtype=pl.String, eager=True)
    return found.scatter(likely, frame[likely].select(which).to_series()).cast(SAVES_ITSELF)


class Names:
    """Reads each name once, since they recur and the patterns are slow."""

    def __init__(self) -> None:
        kinds = {"name": pl.UInt64, "application": pl.Categorical, "program": SAVES_ITSELF}
        self._known = pl.DataFrame(schema=kinds)  # type: ignore[arg-type]

    def read(self, names: pl.Series) -> pl.DataFrame:
        """Gives the hash as `name`, the `application` and the `program`."""
        hashes = names.hash().rename("name")
        known = self._known if self._known.height < _REMEMBERED else self._known.clear()
        new = names.filter(~hashes.is_in(known["name"].implode())).unique()
        if len(new):
            read = new.to_frame().select(
                name=new.hash(),
                application=application(pl.first()).cast(pl.Categorical),
                program=known_program(new),
            )
            self._known = known = pl.concat([known, read], rechunk=True)
        return hashes.to_frame().join(known, "name", "left", maintain_order="left")

"""Options that several verbs share. Values stay text here: the settings parse them."""

from pathlib import Path
from typing import Annotated

import typer

Name = Annotated[str, typer.Argument(help="The job, as `reprise ls` names it.")]
Store = Annotated[str | None, typer.Option(metavar="PATH|URL", help="Where checkpoints are kept.")]
Config = Annotated[Path | None, typer.Option(metavar="FILE", help="The site's file.")]
Json = Annotated[bool | None, typer.Option("--json", help="Report in JSON.")]
MaxBandwidth = Annotated[
    str | None, typer.Option(metavar="RATE", help="The most to write or read, such as 200MB/s.")
]

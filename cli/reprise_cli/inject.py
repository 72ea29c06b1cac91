"""`reprise inject`."""

import sys
from typing import Annotated

import typer

from reprise_cli.options import Text, flag
from reprise_core.settings import load_settings
from reprise_shim.reporter import Reporter


def inject(
    file: Annotated[
        typer.FileBinaryRead, typer.Argument(help="YAML or JSON. - is standard input.")
    ],
    image: Annotated[Text, flag("IMAGE", "Reprise's image, as the chart names it.")] = None,
) -> None:
    """Print a Kubernetes manifest with the shim added to its labelled workloads."""
    from importlib.metadata import version

    from reprise_cluster.injection.pod import Shim
    from reprise_cluster.manifests import inject_manifests

    named = load_settings(image=image).image
    shim = Shim(named or f"reprise:{version('reprise-agent')}")
    injected = inject_manifests(file.read(), file.name, shim)
    unnamed = [] if named else [f"without --image, the shim comes from the image {shim.image}"]
    for warning in (*injected.warnings, *unnamed):
        Reporter()(warning)
    sys.stdout.buffer.write(injected.text.encode())

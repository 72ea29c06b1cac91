"""Installs packages of conda-forge in a new folder, on a machine that has no conda."""

import argparse
import asyncio
import os
import shutil
from pathlib import Path

import rattler


async def create(folder: Path, specs: list[str], relocated: str | None) -> None:
    machine = rattler.VirtualPackage.detect(rattler.VirtualPackageOverrides.from_env())
    records = await rattler.solve(["conda-forge"], specs, virtual_packages=machine)
    shutil.rmtree(folder, ignore_errors=True)
    await rattler.install(
        records,
        folder,
        execute_link_scripts=True,
        show_progress=False,
        alternative_target_prefix=relocated,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("specs", nargs="+")
    parser.add_argument("--relocated", metavar="FOLDER", help="where its files believe they are")
    options = parser.parse_args()
    asyncio.run(create(options.folder.absolute(), options.specs, options.relocated))
    os._exit(0)  # Rattler's threads cannot be ended, and crash a Python that shuts down under them.

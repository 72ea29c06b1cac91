"""`micromamba.py FOLDER` installs conda-forge's micromamba, on a machine that has no conda client.

Neither Debian 12 nor PyPI has one from its makers, but PyPI has conda's own library, rattler.
"""

import asyncio
import sys

import rattler


async def main(folder: str) -> None:
    machine = rattler.VirtualPackage.detect()
    packages = await rattler.solve(["conda-forge"], ["micromamba>=2"], virtual_packages=machine)
    await rattler.install(packages, folder, show_progress=False)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))

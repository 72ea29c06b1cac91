"""The last release, which the tests of upgrades start from."""

from tests.slurm.batch import TOOLS


def last_release():
    """Its packages, and under `kubernetes` its chart and the recipe of its image."""
    folder = TOOLS / "release-7014bd5"
    assert (folder / "ready").exists(), f"make {folder}/ready"
    return folder

"""The init container: copies Python and the shim from Reprise's image into the pod's volume."""

import shutil
import sys
from pathlib import Path

from reprise_core.apiserver import names

STAGING = "/payload"
LAUNCHER = f"{names.PAYLOAD_FOLDER}/bin/reprise"

# Kubernetes decides when to give up on a job, so Reprise's own limits are out of the way.
_CONFIG = f"""kubernetes = true
runtime-dir = "{names.RUN_FOLDER}"
agent-wait = "10m"
total-time = "3650d"
max-requeues = 1000000
"""


def deliver(source: Path, volume: Path) -> None:
    """The kubelet runs an init container again when it has to make the pod's sandbox anew."""
    config = volume / "pod.toml"
    if config.exists():
        return
    for folder in source.iterdir():
        shutil.copytree(folder, volume / folder.name, copy_function=shutil.copy, dirs_exist_ok=True)
    (volume / Path(names.PRIVATE_FOLDER).name).mkdir(exist_ok=True)
    draft = config.with_suffix(".part")
    draft.write_text(_CONFIG)
    draft.rename(config)


if __name__ == "__main__":
    try:
        deliver(Path(names.PAYLOAD_FOLDER), Path(STAGING))
    except OSError as error:
        sys.exit(f"reprise: cannot copy the shim into the pod: {str(error)[:500]}")

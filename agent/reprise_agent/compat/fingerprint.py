"""Recording what a checkpoint takes for granted about its node."""

import mmap
import os
from collections.abc import Sequence
from contextlib import suppress

from reprise_agent.compat import cpu
from reprise_agent.compat.identity import identify, opened
from reprise_agent.linux.credentials import User, acting_as
from reprise_core.linux import maps
from reprise_proto.v1.node_pb2 import Fingerprint, MappedFile


def node_fingerprint(criu_version: tuple[int, ...]) -> Fingerprint:
    """Everything but `mapped_files`."""
    system, processor = os.uname(), cpu.first_processor()
    features = cpu.usable_features(processor)
    return Fingerprint(
        host=system.nodename,
        architecture=system.machine,
        cpu_model=processor.get("model name", ""),
        cpu_features=features,
        xsave_bytes=cpu.xsave_size() if "xsave" in features else 0,
        page_bytes=mmap.PAGESIZE,
        kernel=system.release,
        criu_version=criu_version,
    )


def mapped_files(pids: Sequence[int], owner: User) -> list[MappedFile]:
    """The files that these frozen processes have mapped privately, in the order of their paths.

    Left out are deleted files, which CRIU puts in the image, and files that the job writes
    through a shared mapping, which are expected to change. So is whatever `owner` cannot read.
    """
    readers: dict[int, list[bytes]] = {}
    seen: set[bytes] = set()
    written: set[bytes] = set()
    for pid in pids:
        for region in maps.regions(pid):
            if not region.path.startswith(b"/") or region.path.endswith(maps.DELETED):
                continue
            path = maps.exact_path(pid, region)
            if region.shared:
                if region.writable:
                    written.add(path)
            elif path not in seen:
                seen.add(path)
                readers.setdefault(pid, []).append(path)

    files = []
    for pid, paths in readers.items():
        # The job may have mounts of its own, so its paths mean something only below its root.
        with opened(b"/proc/%d/root" % pid, os.O_PATH) as root, acting_as(owner):
            for path in set(paths) - written:
                with suppress(OSError):  # No reason to lose a checkpoint: CRIU checks it too.
                    files.append(identify(root, path))
    return sorted(files, key=lambda file: file.path)

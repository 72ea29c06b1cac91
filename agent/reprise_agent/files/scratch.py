"""A scheduler's scratch folder, whose path changes with the job and is not the user's to create."""

import contextlib
import os
from collections.abc import Iterable

from reprise_agent.files.places import inside
from reprise_agent.files.view import View, lineage, shown
from reprise_proto.errors import Again, RepriseError


def moves(view: View, former: Iterable[bytes], present: set[bytes]) -> dict[bytes, bytes]:
    """For each former folder that cannot be made again, the present one that takes its place."""
    usable = sorted(folder for folder in present if view.may_write(folder))
    found: dict[bytes, bytes] = {}
    for old in former:
        holder = next(filter(view.status, lineage(old)), None)
        if holder is None or holder == old or view.may_write(holder):
            continue
        kin = [new for new in usable if new.startswith(holder + b"/")]
        # Of a job's several folders, such as 7/tmp and 7/work, the one that ends alike.
        kin.sort(key=lambda new: os.path.basename(new) != os.path.basename(old))
        found.update((old, new) for new in kin[:1])
    return found


def refuse_removed(view: View, folders: Iterable[bytes], captured: Iterable[bytes] = ()) -> None:
    """Raises if a folder that only this job has mounted is gone, or is losing `captured` files.

    Before 24.05, Slurm removes a job's own /tmp as it sends SIGTERM, and not when the job has gone.
    """
    private = []
    for folder in folders:
        if (status := view.status(folder)) is None:
            continue
        if status.st_nlink == 0:
            raise RepriseError(
                f"its {shown(folder)} has been removed, so a checkpoint would lack its files.",
                "Slurm before 24.05 does that as it requeues or preempts a job, which then "
                "continues from its last checkpoint.",
            )
        with contextlib.suppress(OSError):
            private += [] if os.path.samestat(status, os.stat(folder)) else [folder]
    for path in (path for path in captured if inside(path, private) and not view.status(path)):
        raise Again(f"{shown(path)} was removed while the job was frozen.")

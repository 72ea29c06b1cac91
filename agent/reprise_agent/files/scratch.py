"""A scheduler's scratch folder, whose path changes with the job and is not the user's to create."""

import os
from collections.abc import Iterable

from reprise_agent.files.places import lineage
from reprise_agent.files.view import View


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

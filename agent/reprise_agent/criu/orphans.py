"""Keeping orphans in the tree across a restore.

To put an orphan back into a session other than init's, CRIU forks it from a helper, which exits
before init is a subreaper again. The orphan would fall to the keeper, and be lost to the next
checkpoint. One that leads a session needs no helper, so each is given its own.
"""

from collections.abc import Sequence

from reprise_proto.v1.criu_pb2 import Process


def give_own_sessions(tree: Sequence[Process]) -> None:
    """`tree` has init first, and parents before their children."""
    init = tree[0]
    orphans = [p for p in tree if p.parent == init.pid and p.session not in (init.session, p.pid)]
    for orphan in orphans:
        family, former = {orphan.pid}, orphan.session
        for process in tree:
            if process.parent in family:
                family.add(process.pid)
        for process in tree:
            if process.pid in family and process.session == former:
                process.session = orphan.pid
                if process.group not in family or process is orphan:
                    process.group = orphan.pid

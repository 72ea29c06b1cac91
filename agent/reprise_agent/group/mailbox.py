"""The notes that a job's parts leave each other in the store.

A note's name says whose it is and what it is about, so one listing shows how far all have come.
Names begin with the claim's id, so what an earlier run left behind means nothing to this one.
"""

import os
import re
from collections import defaultdict
from collections.abc import Callable

from blake3 import blake3

from reprise_agent.history.history import GROUP
from reprise_agent.image.folder import JobFolder
from reprise_proto.errors import Again, Cause, RepriseError
from reprise_proto.problems import printable
from reprise_proto.v1.group_pb2 import GroupNote, Membership

SEAT, ALIVE, ENDED = "seat", "alive", "ended"
LOST = "lost"
"""It did not come to its own end, so the others cannot go on."""

Posted = dict[str, set[int]]
"""The parts that have a note, by topic."""

_NAME = re.compile(r"(\w+)\.([\w-]+)\.([0-9]{1,6})", re.ASCII)
_LARGEST = 64 << 20


class Mailbox:
    def __init__(self, folder: JobFolder, claim_id: str, member: Membership) -> None:
        self.job = folder.name
        self.index = member.index
        self.everyone = set(range(member.count))
        self._folder = folder
        self._claim_id = claim_id

    def post(self, topic: str, note: GroupNote | None = None) -> None:
        self._folder.put(self._path(topic, self.index), _signed(note))

    def take_seat(self, note: GroupNote | None = None) -> bool:
        """False if another run has been this part under this claim."""
        return self._folder.create(self._path(SEAT, self.index), _signed(note))

    def read(self, topic: str, part: int) -> GroupNote:
        return self._folder.get(self._path(topic, part), GroupNote, _LARGEST)

    def look(self) -> Posted:
        posted: Posted = defaultdict(set)
        for found in filter(None, map(_NAME.fullmatch, self._folder.list(GROUP))):
            if found[1] == self._claim_id:
                posted[found[2]].add(int(found[3]))
        return posted

    def erase(self, is_stale: Callable[[str], bool]) -> None:
        """The notes on those topics, and all of other claims."""
        for found in filter(None, map(_NAME.fullmatch, self._folder.list(GROUP))):
            if found[1] != self._claim_id or is_stale(found[2]):
                self._folder.delete(GROUP + found[0])

    def secret(self, purpose: str) -> bytes:
        """The same for all parts of this run, and unknown to their users."""
        text = f"group {self._claim_id} {purpose}".encode()
        return blake3(text, key=self._folder.keys.sealing).digest()

    def trouble(self, topic: str, part: int) -> RepriseError:
        """What a note of `about` says, as the others should tell it."""
        note = self.read(topic, part)
        kind = Again if note.again else RepriseError
        cause = Cause.__members__.get(note.cause, Cause.INTERNAL)
        return kind(f"part {part}, on {note.node}: {note.what}", note.cure, cause)

    def _path(self, topic: str, part: int) -> str:
        return f"{GROUP}{self._claim_id}.{topic}.{part}"


def about(error: RepriseError) -> GroupNote:
    return GroupNote(
        what=printable(error.what),
        cure=printable(error.cure),
        cause=error.cause.name,
        again=isinstance(error, Again),
    )


def listed(parts: set[int]) -> str:
    """For messages."""
    numbers = [*map(str, sorted(parts)[:10]), *(["more"] if len(parts) > 10 else [])]
    return f"part{'s' * (len(parts) > 1)} {', '.join(numbers)}"


def _signed(note: GroupNote | None) -> GroupNote:
    signed = GroupNote(node=os.uname().nodename)
    signed.MergeFrom(note or GroupNote())
    return signed

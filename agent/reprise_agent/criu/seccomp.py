"""Taking the recorder's seccomp filter out of an image. The job gets a new one."""

import struct

from reprise_agent.criu.images import Edited, Image
from reprise_agent.image.reader import Reader
from reprise_proto.v1.criu_pb2 import Seccomp

_FILTERS = "seccomp.img"
_SEEN = struct.pack("<HBBI", 0x15, 0, 1, 0x52505253)
"""The instruction with which that filter lets the library's calls pass."""


def drop_trap(reader: Reader, image: Edited) -> None:
    """It gives its place in each chain to the next, of which init has always installed one."""
    chains = Image.parse(reader.read_bytes(_FILTERS), Seccomp)
    filters = chains.entries[0].filters
    for trap in filters:
        if _SEEN in trap.program and trap.HasField("next"):
            trap.CopyFrom(filters[trap.next])
    image.replace(_FILTERS, bytes(chains))

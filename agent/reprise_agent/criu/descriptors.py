"""Which files an image's processes have open, and under which numbers."""

from reprise_agent.criu.images import Image
from reprise_agent.image.reader import Reader
from reprise_proto.v1.criu_pb2 import Descriptor, Objects

TABLES = "fdinfo-"


def descriptors_of(reader: Reader, pid: int) -> list[Descriptor]:
    """None for a zombie."""
    if not reader.has(name := f"ids-{pid}.img"):
        return []
    objects = Image.parse(reader.read_bytes(name), Objects, most=1).entries[0]
    table = f"{TABLES}{objects.descriptors}.img"
    return Image.parse(reader.read_bytes(table), Descriptor).entries if reader.has(table) else []

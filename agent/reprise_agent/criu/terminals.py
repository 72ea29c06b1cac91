"""The terminals in an image, at a restore."""

from reprise_agent.criu.images import TERMINALS, Edited, Image
from reprise_agent.image.reader import Reader
from reprise_agent.linux.entry import Entry
from reprise_proto.v1.criu_pb2 import File, Terminal


def adapt(reader: Reader, files: list[File], image: Edited, entry: Entry) -> None:
    """The job's ptys get their numbers back, in a /dev/pts that only the job has."""
    if not reader.has(TERMINALS):
        return
    terminals = Image.parse(reader.read_bytes(TERMINALS), Terminal)
    for terminal in terminals.entries:  # CRIU would set the old owner, and fail if it may not.
        terminal.ClearField("uid")
        terminal.ClearField("gid")
    image.replace(TERMINALS, bytes(terminals))
    numbers = {each.id: each.pty.number for each in terminals.entries if each.HasField("pty")}
    paths = {file.id: file.regular for file in files}
    for opened in (file.terminal for file in files if file.HasField("terminal")):
        if opened.terminal in numbers and paths[opened.regular].name.endswith(b"/ptmx"):
            paths[opened.regular].name += b"@%d" % numbers[opened.terminal]  # See opening.c.
            paths[opened.regular].ClearField("mode")
    if numbers:
        entry.mount_ptys()

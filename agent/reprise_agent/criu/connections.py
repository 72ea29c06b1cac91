"""Sockets in a fresh image: connections inside the job are settled, and the others are cut.

CRIU would rather restore every connection or none, behind firewall rules that do not travel to
another node. Here each inner connection has what was in flight moved into its receiver's queue.
Nothing is then left to send, so neither end can reset the other while only one of them exists. A
FIN would, so it is taken out, and the supplement has it sent again once both ends are there.
"""

import socket
from collections.abc import Callable, MutableMapping, Sequence

from reprise_agent.criu.images import Image
from reprise_agent.linux.network import Address, End, address
from reprise_proto.errors import Cause, RepriseError
from reprise_proto.v1.criu_pb2 import File, Inet, TcpStream

ESTABLISHED, CALLING, ANSWERED, FIN_WAIT1, FIN_WAIT2 = 1, 2, 3, 4, 5
CLOSED, CLOSE_WAIT, LAST_ACK, LISTENING, CLOSING = 7, 8, 9, 10, 11
_SENT_FIN = (FIN_WAIT1, FIN_WAIT2, LAST_ACK, CLOSING)
_GOT_FIN = (CLOSE_WAIT, LAST_ACK, CLOSING)
_SHUT_FOR_READING, _SHUT_BOTH_WAYS = 1, 3
_OUTSIDE = 1
"""CRIU's mark on a Unix socket that is not the job's."""
_SEQUENCE_SPACE = 1 << 32


class Unsettled(RepriseError):
    """The job was frozen at a bad moment. Another moment will do."""

    def __init__(self, port: int) -> None:
        what = f"a connection inside the job, on port {port}, was being made or ended."
        super().__init__(what, cause=Cause.UNAVAILABLE)


def ends(inet: Inet) -> tuple[End, End]:
    """Its own, and its peer's."""
    return (address(inet.source), inet.source_port), (address(inet.target), inet.target_port)


def tcp_connections(files: Sequence[File]) -> dict[tuple[End, End], Inet]:
    sockets = (file.inet for file in files if file.inet.protocol == socket.IPPROTO_TCP)
    return {ends(inet): inet for inet in sockets if inet.target_port}


def settle_tcp(
    files: Sequence[File],
    images: MutableMapping[str, bytes],
    orphans: set[tuple[End, End]],
    is_other_part: Callable[[Address], bool] = lambda _: False,
) -> set[int]:
    """Returns the inodes of the sockets whose FIN was taken out.

    `orphans` are sockets on this node that have been closed, but still have bytes to deliver.

    A connection to another part of the job stays as it is: TCP sends again what the cut dropped.
    """
    connections = tcp_connections(files)
    listening = {file.inet.source_port for file in files if file.inet.state == LISTENING}
    shut: set[int] = set()
    for (own, peer), inet in connections.items():
        if is_other_part(peer[0]):
            continue
        local = own[0] == peer[0] or peer[0].is_loopback
        if other := connections.get((peer, own)):
            if _stream_name(inet) not in images and inet.state != CLOSED:
                raise RepriseError(
                    f"the job has a TCP connection to itself, on port {min(own[1], peer[1])}, "
                    "which only a site agent can save.",
                    "Ask an administrator to run `reprise agent`.",
                )
            if own < peer and CLOSED not in (inet.state, other.state):
                _deliver(inet, other, images)
                _deliver(other, inet, images)
                shut |= {end.inode for end in (inet, other) if _reopen(end)}
        elif (peer, own) in orphans or (
            local and peer[1] in listening and inet.state not in (CLOSED, FIN_WAIT2, *_GOT_FIN)
        ):
            raise Unsettled(peer[1])
        elif inet.state in _GOT_FIN and _stream_name(inet) in images:
            _drop_output(inet, images)  # The peer has said all, and the job may still read it.
        elif inet.state != CLOSED:
            _disconnect(inet)
    for inet in connections.values():
        if inet.state == CLOSED:
            _keep_last_words(inet, images)
    return shut


def cut_unix(files: list[File]) -> None:
    """To the job it looks as if the peer had closed its end."""
    outside = {file.unix.inode for file in files if file.unix.marks & _OUTSIDE}
    files[:] = [file for file in files if not file.unix.marks & _OUTSIDE]
    for unix in (file.unix for file in files if file.unix.peer in outside):
        unix.peer = 0
        if unix.type == socket.SOCK_DGRAM:
            unix.state = CLOSED
        else:
            unix.shutdown = _SHUT_BOTH_WAYS


def _disconnect(inet: Inet) -> None:
    inet.state, inet.shutdown = CLOSED, _SHUT_BOTH_WAYS
    inet.source_port = inet.target_port = 0
    inet.ClearField("interface")


def _deliver(sender: Inet, receiver: Inet, images: MutableMapping[str, bytes]) -> None:
    sent, received = _stream(sender, images), _stream(receiver, images)
    out, into = sent.entries[0], received.entries[0]
    # The sockets were saved one after the other, while the kernel went on moving their bytes.
    end = (out.out_end - (sender.state in _SENT_FIN)) % _SEQUENCE_SPACE
    missing = (end - into.in_end + (receiver.state in _GOT_FIN)) % _SEQUENCE_SPACE
    if missing > out.out_length or sender.state == CALLING:
        raise Unsettled(min(sender.source_port, sender.target_port))
    in_flight = sent.rest[len(sent.rest) - missing :]
    sent.rest = sent.rest[: out.in_length]
    out.out_length = out.unsent_length = 0
    received.rest = received.rest[: into.in_length] + in_flight + received.rest[into.in_length :]
    into.in_length += missing
    into.in_end = into.window_offered_at = into.window_updated_at = out.out_end = end
    out.send_window = min(into.receive_window, out.largest_window)
    images[_stream_name(sender)], images[_stream_name(receiver)] = bytes(sent), bytes(received)


def _reopen(inet: Inet) -> bool:
    """Whether it had sent its FIN."""
    state, inet.state = inet.state, ESTABLISHED
    if inet.shutdown & _SHUT_FOR_READING and state not in _GOT_FIN:  # That sends nothing.
        inet.shutdown = _SHUT_FOR_READING
    else:
        inet.ClearField("shutdown")
    return state in _SENT_FIN


def _keep_last_words(inet: Inet, images: MutableMapping[str, bytes]) -> None:
    """CRIU cannot put them into a connection that has ended, so it gets one that is about to."""
    image = _stream(inet, images) if inet.target_port and _stream_name(inet) in images else None
    if not (image and (unread := image.entries[0].in_length)):
        _disconnect(inet)
        return
    inet.state, inet.shutdown = CLOSE_WAIT, _SHUT_BOTH_WAYS
    inet.target_port = inet.target_port ^ 1 << 15 or 1  # Its peer may be in the image too.
    stream = TcpStream(in_length=unread, in_end=unread + 2, out_length=0, out_end=1)
    stream.unsent_length, stream.options, stream.window_scale = 0, 0, 0
    stream.largest_segment = image.entries[0].largest_segment
    images[_stream_name(inet)] = bytes(Image(image.magic, [stream], image.rest[:unread]))


def _drop_output(inet: Inet, images: MutableMapping[str, bytes]) -> None:
    inet.state = CLOSE_WAIT
    image = _stream(inet, images)
    image.rest = image.rest[: image.entries[0].in_length]
    image.entries[0].out_length = image.entries[0].unsent_length = 0
    images[_stream_name(inet)] = bytes(image)


def _stream(inet: Inet, images: MutableMapping[str, bytes]) -> Image[TcpStream]:
    return Image.parse(images[_stream_name(inet)], TcpStream, most=1)


def _stream_name(inet: Inet) -> str:
    return f"tcp-stream-{inet.inode:x}.img"

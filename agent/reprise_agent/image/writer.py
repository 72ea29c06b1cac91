"""Writes one checkpoint: packs as the bytes arrive, then the manifest, then the job's record."""

import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property, partial
from typing import Self

from reprise_agent.image.buffers import copy
from reprise_agent.image.chunks import chunks_of
from reprise_agent.image.folder import JobFolder
from reprise_agent.image.manifest import delete_attempt, store_manifest, store_part, summarize
from reprise_agent.image.packer import FULL, SMALL, Method, Packer, Stream
from reprise_agent.image.pump import Pump
from reprise_agent.image.sharing import shareable
from reprise_agent.store.protocol import Buffer
from reprise_agent.store.watched import Stalled
from reprise_proto.errors import Cause, RepriseError
from reprise_proto.v1.image_pb2 import Manifest, Part
from reprise_proto.v1.record_pb2 import CheckpointSummary

_SETTLE_SECONDS = 1.0


class Writer:
    """Leaving it without a commit removes what it wrote. Stream names must differ."""

    def __init__(
        self,
        folder: JobFolder,
        sequence: int,
        previous: Part | None,
        method: Method,
        record: Callable[[CheckpointSummary], None],
    ) -> None:
        self.sequence = sequence
        self.previous = previous
        """The part of the newest kept checkpoint that is not known to be damaged."""
        self.own_summary = CheckpointSummary()
        """Of this part alone, once it is durable."""
        self._folder = folder
        self._record = record
        self._streams: dict[str, Stream] = {}
        self._bytes_added = 0
        self._may_be_recorded = False
        self._given_up = RepriseError("the checkpoint was given up.", cause=Cause.ABORTED)
        self._packer = Packer(folder, sequence, method, on_failure=self._stop_pump)
        self._pump = Pump(self._packer)
        if previous:
            chunks = shareable(previous, encrypted=method.encrypt, hurried=method.stopping())
            self._packer.share(previous.packs, chunks)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        # Even a record whose write failed may have landed. Only collection can tell.
        if self._may_be_recorded:
            self._packer.close(_SETTLE_SECONDS)
        else:
            self._abort()

    @property
    def bytes_read(self) -> int:
        return self._pump.bytes_read + self._bytes_added

    @property
    def bytes_done(self) -> int:
        """Those read, less those that wait for the store."""
        return self.bytes_read - self._packer.waiting_bytes

    @property
    def error(self) -> RepriseError | None:
        """The first failure. It closes all pipes, so it is the cause of their writers' errors."""
        return None if self._packer.error is self._given_up else self._packer.error

    def add_stream(self, name: str, fd: int) -> None:
        """Take over the read end of a pipe, and read it to its end in the background."""
        try:
            stream = self._enlist(Stream(name))
        except RepriseError:
            os.close(fd)
            raise
        self._pump.add(stream, fd)

    def add_bytes(self, name: str, data: Buffer) -> None:
        self.add_pieces(name, len(data), [data])

    def add_pieces(self, name: str, size: int, pieces: Iterable[Buffer]) -> None:
        """Copy a stream of `size` bytes now. Each piece is done with before the next is taken."""
        source, piece = iter(pieces), memoryview(b"")

        def fill(_: int, into: memoryview) -> None:
            nonlocal piece
            while into:
                piece = piece or memoryview(next(source))
                count = min(len(piece), len(into))
                copy(piece[:count], into)
                into, piece = into[count:], piece[count:]

        self._add(self._enlist(Stream(name)), size, fill)

    def add_file(self, name: str, fd: int, size: int) -> None:
        """Copy the first `size` bytes of a regular file now. The descriptor stays the caller's."""
        self._add(self._enlist(Stream(name)), size, partial(_read_exactly, name, fd))

    def store_ahead(self, fd: int, offset: int, size: int) -> None:
        """Bytes that a stream is likely to bring later, and then need not wait for the store."""

        def fill(done: int, into: memoryview) -> None:
            with suppress(OSError):  # Whatever the buffer holds instead, no stream will refer to.
                os.preadv(fd, [into], offset + done)

        self._add(Stream(""), size, fill)

    def reuse(self, name: str, previous_name: str) -> bool:
        """Add a stream of `previous` as it is. False if it must be added anew instead."""
        former = self._previous_streams.get(previous_name)
        stream = self._packer.known(name, chunks_of(former.index)) if former else None
        if stream:
            self._enlist(stream)
        return stream is not None

    def drain(self) -> None:
        """Return when every pipe has ended and no byte of it refers to its writer's memory."""
        self._pump.drain()
        self._packer.check()

    def close_pipes(self) -> None:
        """Give up, and have whoever writes to a pipe fail. Nothing can be committed after it."""
        self._packer.fail(self._given_up)

    def commit(
        self,
        part: Part,
        reason: str,
        report: Callable[[int], object] = lambda _: None,
        others: Callable[[], Iterable[Part]] = list,
    ) -> CheckpointSummary:
        """Make the checkpoint durable and the job's newest. Raises Superseded.

        The stored part gains the streams, and a last phase, "flush": the wait for the packs.
        `report` is given `bytes_done` as that grows. `others` waits for the job's other parts.
        """
        manifest = self._flushed(part, report)
        manifest.parts.extend(others())
        manifest.created, manifest.reason = time.time(), reason
        store_manifest(self._folder, manifest)
        summary = summarize(manifest)
        self._may_be_recorded = True
        self._record(summary)
        return summary

    def store_part(self, part: Part, index: int, report: Callable[[int], object]) -> Part:
        """Instead of a commit, for any part but the first. Returns one of the first's `others`."""
        whole = self._flushed(part, report).parts[0]
        listed = store_part(self._folder, self.sequence, index, whole)
        self._may_be_recorded = True
        return listed

    def _flushed(self, part: Part, report: Callable[[int], object]) -> Manifest:
        started = time.monotonic()
        self.drain()
        self._pump.stop()
        self._pump.join()
        self._packer.finish(lambda: report(self.bytes_done))
        self.previous, self._previous_streams = None, {}
        folder = self._folder
        manifest = Manifest(
            owner=folder.owner, job=folder.name, sequence=self.sequence, parts=[part]
        )
        stored = manifest.parts[0]
        del stored.streams[:], stored.packs[:]
        self._packer.describe(self._streams.values(), stored)
        stored.phases.add(name="flush", seconds=time.monotonic() - started)
        self.own_summary = summarize(manifest)
        return manifest

    @cached_property
    def _previous_streams(self) -> dict[str, Part.Stream]:
        return {stream.name: stream for stream in self.previous.streams} if self.previous else {}

    def _add(self, stream: Stream, size: int, fill: Callable[[int, memoryview], None]) -> None:
        try:
            if size <= SMALL:
                fill(0, data := memoryview(bytearray(size)))
                self._packer.add_small(stream, data)
                self._bytes_added += size
                return
            done, rest = 0, b""
            while done < size:
                buffer = self._packer.take_buffer()
                used = min(FULL, len(rest) + size - done)
                buffer[: len(rest)] = rest
                fill(done, buffer[len(rest) : used])
                done += used - len(rest)
                self._bytes_added += used - len(rest)
                rest = self._packer.add_buffer(stream, buffer, used, ends=done == size)
        except RepriseError as error:
            self._packer.fail(error)
            raise

    def _enlist(self, stream: Stream) -> Stream:
        if self._streams.setdefault(stream.name, stream) is not stream:
            twice = f"the image has two streams named {stream.name}."
            raise RepriseError(twice, cause=Cause.INTERNAL)
        return stream

    def _stop_pump(self) -> None:
        self._pump.stop()

    def _abort(self) -> None:
        self.close_pipes()
        self._pump.join()
        self._packer.close(_SETTLE_SECONDS)
        if isinstance(self.error, Stalled):
            return  # Tidying would stall just as long.
        with suppress(RepriseError):  # What stays is garbage for the next collection.
            delete_attempt(self._folder, self.sequence)


def _read_exactly(name: str, fd: int, offset: int, into: memoryview) -> None:
    done = 0
    while done < len(into):
        try:
            count = os.preadv(fd, [into[done:]], offset + done)
        except OSError as error:
            raise RepriseError(f"cannot read {name}: {error.strerror}.") from None
        if count == 0:
            raise RepriseError(
                f"{name} became shorter while it was being copied.",
                "Stop whatever changes it from outside the job.",
                Cause.ABORTED,
            )
        done += count

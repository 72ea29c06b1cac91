"""Writes one checkpoint: packs as the bytes arrive, then the manifest, then the job's record."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Self

from reprise_agent.image.buffers import BUFFER_SIZE
from reprise_agent.image.folder import JobFolder
from reprise_agent.image.manifest import delete_attempt, store_manifest, summarize
from reprise_agent.image.packer import CHUNK_SIZE, Packer, Stream
from reprise_agent.image.pump import Pump
from reprise_agent.store.protocol import Buffer
from reprise_agent.store.watched import Stalled
from reprise_proto.errors import Cause, RepriseError
from reprise_proto.v1.image_pb2 import Manifest, Part
from reprise_proto.v1.record_pb2 import CheckpointSummary

_SETTLE_SECONDS = 1.0


class Writer:
    """Leaving it without a commit removes what it wrote. Stream names must differ."""

    def __init__(
        self, folder: JobFolder, sequence: int, record: Callable[[CheckpointSummary], None]
    ) -> None:
        self.sequence = sequence
        self._folder = folder
        self._record = record
        self._streams: dict[str, Stream] = {}
        self._bytes_added = 0
        self._may_be_recorded = False
        self._given_up = RepriseError("the checkpoint was given up.", cause=Cause.ABORTED)
        self._packer = Packer(folder, sequence, on_failure=self._stop_pump)
        self._pump = Pump(self._packer)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        # Even a record whose write failed may have landed. Only collection can tell.
        if not self._may_be_recorded:
            self._abort()

    @property
    def bytes_read(self) -> int:
        return self._pump.bytes_read + self._bytes_added

    @property
    def error(self) -> RepriseError | None:
        """The first failure. It closes all pipes, so it is the cause of their writers' errors."""
        return None if self._packer.error is self._given_up else self._packer.error

    def add_stream(self, name: str, fd: int) -> None:
        """Take over the read end of a pipe, and read it to its end in the background."""
        try:
            stream = self._new_stream(name)
        except RepriseError:
            os.close(fd)
            raise
        self._pump.add(stream, fd)

    def add_bytes(self, name: str, data: Buffer) -> None:
        stream, view = self._new_stream(name), memoryview(data)
        for start in range(0, len(view), CHUNK_SIZE):
            self._packer.add_small(stream, view[start : start + CHUNK_SIZE])
        self._bytes_added += len(view)

    def add_file(self, name: str, fd: int, size: int) -> None:
        """Copy the first `size` bytes of a regular file now. The descriptor stays the caller's."""
        stream = self._new_stream(name)
        for start in range(0, size, BUFFER_SIZE):
            buffer, length = self._packer.take_buffer(), min(BUFFER_SIZE, size - start)
            try:
                _read_exactly(name, fd, start, buffer[:length])
            except RepriseError as error:
                self._packer.fail(error)
                raise
            self._packer.add_buffer(stream, buffer, length)
            self._bytes_added += length

    def drain(self) -> None:
        """Return when every pipe has ended and no byte of it refers to its writer's memory."""
        self._pump.drain()
        self._packer.check()

    def close_pipes(self) -> None:
        """Give up, and have whoever writes to a pipe fail. Nothing can be committed after it."""
        self._packer.fail(self._given_up)

    def commit(self, part: Part, reason: str) -> CheckpointSummary:
        """Make the checkpoint durable and the job's newest. Raises Superseded.

        The stored part gains the streams, and a last phase, "flush": the wait for the packs.
        """
        started = time.monotonic()
        self.drain()
        self._pump.stop()
        self._pump.join()
        packs = self._packer.finish()
        manifest = Manifest(
            owner=self._folder.owner,
            job=self._folder.name,
            sequence=self.sequence,
            created=time.time(),
            reason=reason,
            parts=[part],
        )
        stored = manifest.parts[0]
        del stored.streams[:], stored.packs[:]
        stored.packs.extend(packs)
        for stream in self._streams.values():
            stored.streams.add(name=stream.name, size=stream.size, index=b"".join(stream.entries))
        stored.phases.add(name="flush", seconds=time.monotonic() - started)
        store_manifest(self._folder, manifest)
        summary = summarize(manifest)
        self._may_be_recorded = True
        self._record(summary)
        return summary

    def _new_stream(self, name: str) -> Stream:
        stream = Stream(name)
        if self._streams.setdefault(name, stream) is not stream:
            raise RepriseError(f"the image has two streams named {name}.", cause=Cause.INTERNAL)
        return stream

    def _stop_pump(self) -> None:
        self._pump.stop()

    def _abort(self) -> None:
        self.close_pipes()
        self._pump.join()
        self._packer.settle(_SETTLE_SECONDS)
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

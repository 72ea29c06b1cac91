"""A script that moves one process's GPU memory through a pipe, by the driver's custom storage.

It runs as the job's user and imports nothing of Reprise. Its argument is the request, as JSON. It
answers each of three steps with a line, and takes the next when it is sent a byte:

1. It makes a context on each of the process's GPUs.
2. The driver maps the process's memory here. The answer has its size on each GPU.
3. That memory goes to stdout or comes from stdin, in that order, and the operation is completed.
"""

import ctypes
import json
import os
import sys
import uuid
from ctypes import POINTER, Structure, byref, c_char, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

_BLOCK = 4 << 20


class _Mapping(Structure):
    _fields_ = (("address", c_uint64), ("size", c_size_t), ("stream", c_void_p))


class _Operation(Structure):
    _fields_ = (("handle", c_void_p), ("mappings", POINTER(_Mapping)), ("count", c_uint))


class _CheckpointArguments(Structure):
    _fields_ = (("operation", POINTER(POINTER(_Operation))), ("reserved", c_char * 56))


class _RestoreArguments(Structure):
    _fields_ = (
        ("pairs", c_void_p),
        ("pair_count", c_uint),
        ("padding", c_uint),
        ("operation", POINTER(POINTER(_Operation))),
        ("reserved", c_char * 40),
    )


class _Refused(Exception):
    """With the driver's code."""


class _Exporter:
    def __init__(self, gpus: list[str]) -> None:
        self._cuda = ctypes.CDLL("libcuda.so.1")
        self._operation = POINTER(_Operation)()
        self._call("cuInit", 0)
        self._call("cuDeviceGetCount", byref(count := c_int()))
        for ordinal in range(count.value):
            self._call("cuDeviceGet", byref(device := c_int()), ordinal)
            if self._uuid(device) in gpus:
                self._call("cuDevicePrimaryCtxRetain", byref(context := c_void_p()), device)
                self._call("cuCtxSetCurrent", context)
        self._call("cuMemAllocHost_v2", byref(pinned := c_void_p()), c_size_t(_BLOCK))
        self._pinned = (c_char * _BLOCK).from_address(pinned.value or 0)

    def checkpoint(self, pid: int) -> None:
        arguments = _CheckpointArguments(ctypes.pointer(self._operation))
        self._call("cuCheckpointProcessCheckpoint", pid, byref(arguments))

    def restore(self, pid: int, pairs: list[list[str]]) -> None:
        names = (uuid.UUID(name.removeprefix("GPU-")).bytes for pair in pairs for name in pair)
        raw = ctypes.create_string_buffer(b"".join(names))
        listed = ctypes.addressof(raw) if pairs else None
        arguments = _RestoreArguments(listed, len(pairs), 0, ctypes.pointer(self._operation))
        self._call("cuCheckpointProcessRestore", pid, byref(arguments))

    def sizes(self) -> dict[str, int]:
        return {self._enter(mapping): mapping.size for mapping in self._mappings()}

    def copy(self, pipe: int, *, out: bool) -> None:
        for mapping in self._mappings():
            self._enter(mapping)
            stream = c_void_p(mapping.stream)
            for offset in range(0, mapping.size, _BLOCK):
                there, size = c_uint64(mapping.address + offset), min(_BLOCK, mapping.size - offset)
                if out:
                    self._call("cuMemcpyDtoHAsync_v2", self._pinned, there, c_size_t(size), stream)
                    self._call("cuStreamSynchronize", stream)
                block = memoryview(self._pinned).cast("B")[:size]
                while block:
                    if not (count := (os.writev if out else os.readv)(pipe, [block])):
                        sys.exit("the memory was cut short")
                    block = block[count:]
                if not out:
                    self._call("cuMemcpyHtoDAsync_v2", there, self._pinned, c_size_t(size), stream)
                    self._call("cuStreamSynchronize", stream)

    def complete(self) -> None:
        self._call("cuCheckpointOperationComplete", c_void_p(self._operation.contents.handle))

    def _mappings(self) -> Any:
        return self._operation.contents.mappings[: self._operation.contents.count]

    def _enter(self, mapping: _Mapping) -> str:
        """Nothing promises an order of the GPUs, and only its stream tells which one it is."""
        self._call("cuStreamGetCtx", c_void_p(mapping.stream), byref(context := c_void_p()))
        self._call("cuCtxSetCurrent", context)
        self._call("cuCtxGetDevice", byref(device := c_int()))
        return self._uuid(device)

    def _uuid(self, device: c_int) -> str:
        self._call("cuDeviceGetUuid_v2", raw := ctypes.create_string_buffer(16), device)
        return f"GPU-{uuid.UUID(bytes=raw.raw)}"

    def _call(self, function: str, *arguments: object) -> None:
        if code := getattr(self._cuda, function)(*arguments):
            raise _Refused(code, function)


def main() -> None:
    request, answers = json.loads(sys.argv[1]), os.dup(1)
    os.dup2(2, 1)  # Whatever the library prints must not pass for an answer.

    def answer(code: int = 0, **more: object) -> None:
        os.write(answers, json.dumps({"code": code, **more}).encode() + b"\n")
        if not os.read(0, 1):
            sys.exit()

    exporter, out = _Exporter(request["gpus"]), request["call"] == "checkpoint"
    answer()
    try:
        if out:
            exporter.checkpoint(request["pid"])
        else:
            exporter.restore(request["pid"], request["pairs"])
    except _Refused as refusal:
        answer(refusal.args[0])
        return
    answer(sizes=exporter.sizes())
    exporter.copy(answers if out else 0, out=out)
    if out and not os.read(0, 1):  # The answer must not come before the bytes have been taken.
        sys.exit()
    exporter.complete()
    answer()


if __name__ == "__main__":
    main()

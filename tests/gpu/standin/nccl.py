"""The stand-in NCCL, called through the loader as a program that is linked to it would."""

import ctypes
import sys
import time

IN_PROGRESS = 7
BYTE, FLOAT = 0, 7


class UniqueId(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 128),)


class Nccl:
    def __init__(self, own, idle=()):
        """It takes memory on its own GPU, and on those where it has an idle context."""
        self._cuda, context, memory = ctypes.CDLL("libcuda.so.1"), ctypes.c_long(), ctypes.c_long()
        for gpu in (*idle, own):
            if (
                self._cuda.cuInit(0)
                or self._cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), gpu)
                or self._cuda.cuCtxSetCurrent(context)
                or self._cuda.cuMemAlloc_v2(ctypes.byref(memory), ctypes.c_size_t(1))
            ):
                sys.exit(f"CUDA does not start on GPU {gpu}")
        self.own = ctypes.CDLL("libnccl.so.2")  # Privately, as Python's modules load it.
        self._preloaded = ctypes.CDLL(None)

    def __call__(self, name, *arguments):
        function = getattr(self._preloaded, f"nccl{name}", None) or getattr(self.own, f"nccl{name}")
        if (result := function(*arguments)) not in (0, IN_PROGRESS):
            sys.exit(f"nccl{name} returned {result}")

    def synchronize(self):
        self._cuda.cuCtxSynchronize()

    def unique_id(self):
        self("GetUniqueId", ctypes.byref(made := UniqueId()))
        return bytes(made)

    def join(self, unique_id, rank, size, blocking=True):
        comm, name = ctypes.c_void_p(), UniqueId.from_buffer_copy(unique_id)
        self("CommInitRankConfig", ctypes.byref(comm), size, name, rank, _config(blocking))
        return self._ready(comm)

    def split(self, parent, color, key, blocking=True):
        comm = ctypes.c_void_p()
        self("CommSplit", parent, color, key, ctypes.byref(comm), _config(blocking or color < 0))
        return None if color < 0 else self._ready(comm)

    def _ready(self, comm):
        state = ctypes.c_int(IN_PROGRESS)
        while state.value == IN_PROGRESS:
            time.sleep(0.001)
            if comm:
                self("CommGetAsyncError", comm, ctypes.byref(state))
        return comm


def _config(blocking):
    return (ctypes.c_int * 32)(0, 0, 0, 0, blocking)

"""A script that calls NVIDIA's libraries, so that a call that hangs can be ended by killing it.

It answers each line of JSON on stdin with one on stdout. It runs as the job's user and imports
nothing of Reprise. A library is imported only by the request that needs it.
"""

import contextlib
import ctypes
import functools
import json
import os
import sys
import uuid
from typing import Any


def main() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Whatever the libraries print must not pass for an answer.
    for line in sys.stdin:
        request = json.loads(line)
        try:
            answer = _inventory() if request["call"] == "inventory" else _call(**request)
        except Exception as error:  # Both libraries raise types of their own when loading fails.
            answer = {"trouble": f"{type(error).__name__}: {error}"}
        print(json.dumps(answer), file=answers, flush=True)


@functools.cache
def _cuda() -> Any:
    from cuda.bindings import driver

    # A restore needs this unless persistence mode is on. It also makes NOT_INITIALIZED, in any
    # later answer, a fact about the process asked after and not about this one.
    (result,) = driver.cuInit(0)
    if result:
        raise RuntimeError(f"cuInit returned {result.name}")
    return driver


def _call(call: str, pid: int, timeout_ms: int, pairs: list[list[str]]) -> dict[str, Any]:
    cuda = _cuda()
    value = 0
    match call:
        case "thread":
            result, value = cuda.cuCheckpointProcessGetRestoreThreadId(pid)
        case "state":
            result, value = cuda.cuCheckpointProcessGetState(pid)
        case "lock":
            arguments = cuda.CUcheckpointLockArgs()
            arguments.timeoutMs = timeout_ms
            (result,) = cuda.cuCheckpointProcessLock(pid, arguments)
        case "checkpoint":
            (result,) = cuda.cuCheckpointProcessCheckpoint(pid, None)
        case "restore":
            (result,) = cuda.cuCheckpointProcessRestore(pid, _restore_arguments(cuda, pairs))
        case "unlock":
            (result,) = cuda.cuCheckpointProcessUnlock(pid, None)
    return {"code": int(result), "value": int(value or 0)}


def _restore_arguments(cuda: Any, pairs: list[list[str]]) -> Any:
    if not pairs:
        return None
    structures = [cuda.CUcheckpointGpuPair() for _ in pairs]
    for structure, pair in zip(structures, pairs, strict=True):
        raw = b"".join(uuid.UUID(name.removeprefix("GPU-")).bytes for name in pair)
        ctypes.memmove(structure.getPtr(), raw, len(raw))  # The bindings' UUIDs are read-only.
    arguments = cuda.CUcheckpointRestoreArgs()
    arguments.gpuPairs = structures
    arguments.gpuPairsCount = len(structures)
    return arguments


def _inventory() -> dict[str, Any]:
    import pynvml as nvml

    try:
        nvml.nvmlInit()
    except (nvml.NVMLError_LibraryNotFound, nvml.NVMLError_DriverNotLoaded):
        return {"driver_version": "", "devices": []}
    with contextlib.suppress(OSError):  # So that the agent can see which one the calls will use.
        ctypes.CDLL("libcuda.so.1")
    devices = []
    for index in range(nvml.nvmlDeviceGetCount()):
        with contextlib.suppress(nvml.NVMLError_NoPermission):  # Another job's GPU.
            devices.append(_device(nvml, nvml.nvmlDeviceGetHandleByIndex(index)))
    return {"driver_version": nvml.nvmlSystemGetDriverVersion(), "devices": devices}


def _device(nvml: Any, handle: Any) -> dict[str, Any]:
    def optional(function: Any, default: Any) -> Any:
        """Older GPUs lack some queries, and a GPU in MIG mode denies some."""
        try:
            return function(handle)
        except (nvml.NVMLError_NotSupported, nvml.NVMLError_NoPermission):
            return default

    memory = optional(nvml.nvmlDeviceGetMemoryInfo, nvml.c_nvmlMemory_t())
    users = optional(nvml.nvmlDeviceGetComputeRunningProcesses, [])
    clients = optional(nvml.nvmlDeviceGetMPSComputeRunningProcesses, [])
    return {
        "uuid": nvml.nvmlDeviceGetUUID(handle),
        "model": nvml.nvmlDeviceGetName(handle),
        "minor": nvml.nvmlDeviceGetMinorNumber(handle),
        "memory_bytes": memory.total,
        "free_bytes": memory.free,
        "mig": optional(nvml.nvmlDeviceGetMigMode, [0])[0] == nvml.NVML_DEVICE_MIG_ENABLE,
        "users": {user.pid: user.usedGpuMemory or 0 for user in users},
        "mps_clients": [client.pid for client in clients],
    }


if __name__ == "__main__":
    main()

"""The back end that runs NVIDIA's cuda-checkpoint."""

import subprocess
from collections.abc import Iterable, Mapping
from pathlib import Path

from reprise_agent.gpu import children
from reprise_agent.gpu.children import Child, Deadline, Spawn
from reprise_agent.gpu.driver import Call, Code, CudaState, DriverReply

# The program reports a result only as the text of cuGetErrorString.
_CODES = {
    '"invalid argument"': Code.INVALID_VALUE,
    '"out of memory"': Code.OUT_OF_MEMORY,
    '"initialization error"': Code.NOT_INITIALIZED,
    '"OS call failed or operation not supported on this OS"': Code.OPERATING_SYSTEM,
    '"the operation cannot be performed in the present state"': Code.ILLEGAL_STATE,
    '"device not ready"': Code.NOT_READY,
    '"operation not permitted"': Code.NOT_PERMITTED,
    '"operation not supported"': Code.NOT_SUPPORTED,
    "Could not find restore thread": Code.NOT_INITIALIZED,
}
_OWN_FAILURE = "Error initializing CUDA"
_QUERIES = {"thread": "--get-restore-tid", "state": "--get-state"}


class Program:
    queries_at_once = 8  # Every run attaches to the driver afresh, which can take seconds.

    def __init__(self, spawn: Spawn, path: Path) -> None:
        self._spawn = spawn
        self._path = path

    def call(
        self,
        call: Call,
        pids: Iterable[int],
        deadline: Deadline,
        *,
        lock_ms: int = 0,
        moves: Mapping[str, str] | None = None,
    ) -> dict[int, DriverReply]:
        operation = [_QUERIES[call]] if call in _QUERIES else ["--action", call]
        options = ["--timeout", str(lock_ms)] if lock_ms else []
        if moves:
            options += ["--device-map", ",".join(f"{old}={new}" for old, new in moves.items())]
        runs: dict[int, Child] = {}
        try:
            for pid in pids:
                argv = [str(self._path), *operation, "--pid", str(pid), *options]
                runs[pid] = children.start(self._spawn, argv)
            return {pid: _reply(call, run, deadline) for pid, run in runs.items()}
        finally:
            children.end(list(runs.values()))


def _reply(call: Call, run: Child, deadline: Deadline) -> DriverReply:
    try:
        stdout, stderr = children.read(run, deadline, line=False)
        status = run.wait(max(1, deadline.left()))
    except (TimeoutError, subprocess.TimeoutExpired):
        return DriverReply(Code.HUNG)
    word = children.last_line(stdout)
    if status == 0:
        if call not in _QUERIES:
            return DriverReply(Code.SUCCESS)
        if call == "thread" and word.isdecimal():
            return DriverReply(Code.SUCCESS, int(word))
        if call == "state" and word.upper() in CudaState.__members__:
            return DriverReply(Code.SUCCESS, CudaState[word.upper()])
    said = children.last_line(stderr) or word or f"it exited with {status}"
    codes = [code for text, code in _CODES.items() if text in said and _OWN_FAILURE not in said]
    return DriverReply(codes[0] if codes else Code.NOT_CALLED, detail=f"cuda-checkpoint: {said}")

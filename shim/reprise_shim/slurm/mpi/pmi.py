"""Serving PMI-1 and PMI-2 to one node's tasks, each on a socket that it inherits.

No library offers this: the servers that exist are parts of slurmstepd and of MPICH's launcher.
"""

import contextlib
import json
import socket
import threading
from collections.abc import Mapping

from reprise_shim.slurm.mpi import pmi_wire
from reprise_shim.slurm.mpi.member import Member
from reprise_shim.slurm.mpi.pmi_wire import Request

_ANSWERS = {
    "init": "response_to_init",
    "get_maxes": "maxes",
    "get_appnum": "appnum",
    "get_universe_size": "universe_size",
    "get_my_kvsname": "my_kvsname",
    "put": "put_result",
    "get": "get_result",
    "barrier_in": "barrier_out",
    "finalize": "finalize_ack",
}
"""Those of PMI-1. PMI-2 names each after its request."""
_Fields = Mapping[str, object]


class PmiServer:
    def __init__(self, member: Member) -> None:
        self._member, self._plan = member, member.plan
        self._changed = threading.Condition()
        self._values = {"universeSize": str(self._plan.size)}
        if mapping := pmi_wire.process_mapping(self._plan.places()):
            self._values["PMI_process_mapping"] = mapping
        self._unsent: dict[str, str] = {}
        self._of_node: dict[str, str] = {}
        self._arrived = self._barriers = 0
        self._gone: int | None = None
        self._sockets: dict[int, socket.socket] = {}
        for rank in member.ranks:
            own, self._sockets[rank] = socket.socketpair()
            threading.Thread(target=self._serve, args=[rank, own], daemon=True).start()

    def connection(self, rank: int) -> socket.socket:
        """The task's end, which the caller closes once the task has it."""
        return self._sockets[rank]

    def variables(self, rank: int) -> dict[str, str]:
        return {
            "PMI_FD": str(self._sockets[rank].fileno()),
            "PMI_JOBID": self._plan.name,
            "PMI_RANK": str(rank),
            "PMI_SIZE": str(self._plan.size),
        }

    def exited(self, rank: int) -> None:
        with self._changed:
            self._gone = rank
            self._check_for_stranded()

    def _serve(self, rank: int, connection: socket.socket) -> None:
        # An error is the task's end, which its exit tells better.
        with connection, connection.makefile("rb") as stream, contextlib.suppress(OSError):
            while request := pmi_wire.read(stream):
                command = request.command
                if command == "abort":
                    code = request.fields.get("exitcode", "")
                    self._member.aborted(rank, int(code) if code.lstrip("-").isdecimal() else 1)
                elif (fields := self._answer(rank, request)) is None:
                    self._member.fail(
                        f"task {rank} has asked PMI for {command!r}, which needs Slurm's own srun"
                    )
                else:
                    name = f"{command}-response" if request.framed else _ANSWERS.get(command, "")
                    connection.sendall(request.reply(name, fields))

    def _answer(self, rank: int, request: Request) -> _Fields | None:
        key, value = request.fields.get("key", ""), request.fields.get("value", "")
        match request.command:
            case "init" | "fullinit":
                self._member.begun(rank)
                return self._greeting(rank, request)
            case "put" | "kvs-put":
                with self._changed:
                    self._values[key] = self._unsent[key] = value
            case "get" | "kvs-get" | "info-getjobattr":
                return _found(request, self._values.get(key))
            case "barrier_in" | "kvs-fence":
                self._barrier()
            case "info-putnodeattr":
                with self._changed:
                    self._of_node[key] = value
                    self._changed.notify_all()
            case "info-getnodeattr":
                waits = request.fields.get("wait", "").upper() in ("TRUE", "1")
                with self._changed:
                    self._changed.wait_for(lambda: key in self._of_node or not waits)
                return _found(request, self._of_node.get(key))
            case "finalize":
                self._member.finalized(rank)
            case other:
                return self._facts().get(other)
        return {}

    def _greeting(self, rank: int, request: Request) -> _Fields:
        if request.framed:
            versions = {"pmi-version": 2, "pmi-subversion": 0}
            own = {"rank": rank, "size": self._plan.size, "appnum": 0}
            return {**versions, **own, "debugged": "FALSE", "pmiverbose": "FALSE"}
        if request.fields.get("pmi_version") == "2":
            return {"pmi_version": 2, "pmi_subversion": 0}
        return {"pmi_version": 1, "pmi_subversion": 1}

    def _facts(self) -> Mapping[str, _Fields]:
        longest = {"kvsname_max": 256, "keylen_max": 64, "vallen_max": pmi_wire.LONGEST_VALUE}
        return {
            "get_maxes": longest,
            "get_appnum": {"appnum": 0},
            "get_universe_size": {"size": self._plan.size},
            "get_my_kvsname": {"kvsname": self._plan.name},
            "job-getid": {"jobid": self._plan.name},
        }

    def _barrier(self) -> None:
        with self._changed:
            before, unsent = self._barriers, None
            self._arrived += 1
            if self._arrived == len(self._member.ranks):
                unsent, self._unsent, self._arrived = self._unsent, {}, 0
            self._check_for_stranded()
        if unsent is not None:
            self._member.gather("pmi", None, json.dumps(unsent).encode(), self._release)
        with self._changed:
            self._changed.wait_for(lambda: self._barriers > before)

    def _check_for_stranded(self) -> None:
        """The exchange hears of a barrier only when all of a node's tasks have come to it."""
        if self._arrived and self._gone is not None:
            self._member.fail(f"task {self._gone} has ended while others wait for it")

    def _release(self, gathered: list[bytes]) -> None:
        with self._changed:
            for values in gathered:
                self._values.update(json.loads(values))
            self._barriers += 1
            self._changed.notify_all()


def _found(request: Request, value: str | None) -> _Fields:
    if request.framed:
        return {"found": "FALSE"} if value is None else {"found": "TRUE", "value": value}
    return {"rc": -1, "msg": "not_found"} if value is None else {"value": value}

"""Serving PMIx to one node's tasks, as the host of OpenPMIx's server library.

The library speaks to the tasks. Its host describes the world, and carries data between nodes.
"""

import contextlib
import ctypes
import itertools
import os
import shutil
import tempfile
import threading
from collections.abc import Iterator
from typing import Any

from reprise_proto.errors import RepriseError
from reprise_shim.relay import write_all
from reprise_shim.slurm.mpi import libpmix
from reprise_shim.slurm.mpi.libpmix import BOOL, RANK, STRING, UINT16, UINT32, Entry, Infos, Proc
from reprise_shim.slurm.mpi.member import Answered, Member

_OWN_VARIABLES = {
    "PMIX_MCA_gds": "hash",  # The others keep their data in shared files.
    "PMIX_MCA_psec": "native",  # munged is outside the job.
    "PMIX_MCA_preg": "^compress",  # Its maps are no strings.
    # Nobody asks this server for the topology, and finding it out would open the GPUs.
    "HWLOC_COMPONENTS": "no_os,stop",
    "HWLOC_PLUGINS_PATH": "",
}
_TIDY_SECONDS = 10


class PmixServer:
    """A process can have only one. Its `_on` methods run on the library's thread."""

    def __init__(self, library: ctypes.CDLL, member: Member, folder: str) -> None:
        self._library, self._member, self._plan = library, member, member.plan
        self._folder = folder
        self._name = self._plan.name.encode()
        self._tickets = itertools.count(1)
        self._lent: dict[int, bytes] = {}
        self._lookups: dict[int, Answered] = {}
        self._release = libpmix.Release(self._on_released)
        self._found = libpmix.Found(self._on_found)
        self._module = libpmix.Module(
            client_connected=libpmix.OnClient(self._on_connected),
            client_finalized=libpmix.OnClient(self._on_finalized),
            abort=libpmix.OnAbort(self._on_abort),
            fence=libpmix.OnFence(self._on_fence),
            fetch=libpmix.OnFetch(self._on_fetch),
            log=libpmix.OnLog(self._on_log),
            # With any at all, the library removes the files that a dead task has registered.
            job_control=libpmix.OnRequest(lambda: libpmix.NOT_SUPPORTED),
        )

    @classmethod
    @contextlib.contextmanager
    def started(cls, library: ctypes.CDLL, member: Member, parent: str) -> Iterator["PmixServer"]:
        """Its files and the tasks' are in a new folder in `parent`."""
        server = cls(library, member, tempfile.mkdtemp(prefix="pmix-", dir=parent))
        try:
            server._start()
            yield server
        finally:
            tidying = threading.Thread(target=library.PMIx_server_finalize, daemon=True)
            tidying.start()
            tidying.join(_TIDY_SECONDS)
            shutil.rmtree(server._folder, ignore_errors=True)

    def variables(self, rank: int) -> dict[str, str]:
        listed = ctypes.POINTER(ctypes.c_char_p)()
        self._call("server_setup_fork", ctypes.byref(Proc(self._name, rank)), ctypes.byref(listed))
        entries = itertools.takewhile(bool, (listed[place] for place in itertools.count()))
        told = (os.fsdecode(entry).partition("=") for entry in entries)
        return {name: value for name, _, value in told} | {"PMIX_MCA_gds": "hash"}

    def _start(self) -> None:
        for name in [name for name in os.environ if name.startswith(("PMIX_", "HWLOC_"))]:
            del os.environ[name]  # They are meant for the tasks, or come from an outer step.
        os.environ.update(_OWN_VARIABLES)
        own = Infos.of(
            [
                ("pmix.srvr.tmpdir", STRING, self._folder),
                ("pmix.sys.tmpdir", STRING, self._folder),
                ("pmix.srv.nspace", STRING, f"{self._plan.name}.servers"),
                ("pmix.srv.rank", RANK, self._member.place),
                ("pmix.hname", STRING, self._plan.nodes[self._member.place]),
            ]
        )
        self._call("server_init", ctypes.byref(self._module), *own.arguments)
        world, ranks = Infos.of([*self._of_world(), *self._of_tasks()]), self._member.ranks
        nspace = ctypes.create_string_buffer(self._name, 256)
        self._register("server_register_nspace", nspace, len(ranks), *world.arguments)
        for rank in ranks:
            task = ctypes.byref(Proc(self._name, rank))
            self._register("server_register_client", task, os.geteuid(), os.getegid(), None)
        self._member.look_up = self._look_up

    def _of_world(self) -> Iterator[Entry]:
        plan, ranks = self._plan, self._member.ranks
        for key in ("univ.size", "job.size", "app.size", "max.size"):
            yield f"pmix.{key}", UINT32, plan.size
        for key in ("local.size", "node.size"):
            yield f"pmix.{key}", UINT32, len(ranks)
        by_node = [",".join(map(str, each)) for each in plan.ranks]
        yield "pmix.jobid", STRING, plan.name
        yield "pmix.job.napps", UINT32, 1
        yield "pmix.num.nodes", UINT32, len(plan.nodes)
        yield "pmix.nmap", STRING, self._map("generate_regex", ",".join(plan.nodes))
        yield "pmix.pmap", STRING, self._map("generate_ppn", ";".join(by_node))
        yield "pmix.lpeers", STRING, by_node[self._member.place]
        yield "pmix.lldr", RANK, ranks[0]
        yield "pmix.tmpdir", STRING, self._folder
        yield "pmix.nsdir", STRING, self._folder
        yield "pmix.tdir.rmclean", BOOL, True

    def _of_tasks(self) -> Iterator[Entry]:
        for place, ranks in enumerate(self._plan.ranks):
            for local, rank in enumerate(ranks):
                entries: list[Entry] = [
                    *((f"pmix.{key}", RANK, rank) for key in ("rank", "grank", "apprank")),
                    *((f"pmix.{key}", UINT16, local) for key in ("lrank", "nrank")),
                    ("pmix.appnum", UINT32, 0),
                    ("pmix.nodeid", UINT32, place),
                    ("pmix.hname", STRING, self._plan.nodes[place]),
                ]
                yield "pmix.pdata", entries

    def _map(self, function: str, text: str) -> str:
        made = ctypes.c_char_p()
        self._call(function, text.encode(), ctypes.byref(made))
        return os.fsdecode(made.value or b"")

    def _register(self, function: str, *arguments: object) -> None:
        """Without a callback, these wait."""
        self._call(function, *arguments, None, None)

    def _call(self, function: str, *arguments: object) -> None:
        status = self._library[f"PMIx_{function}"](*arguments)
        if status not in (libpmix.SUCCESS, libpmix.DONE_AT_ONCE):
            raise RepriseError(
                f"PMIx_{function} of {self._library._name} has failed with status {status}.",
                "Put the folder of another in LD_LIBRARY_PATH, or start the program with mpirun. "
                "A program without MPI runs with --mpi=none.",
            )

    def _on_connected(self, task: "ctypes._Pointer[Proc]") -> int:
        self._member.begun(task[0].rank)
        return libpmix.DONE_AT_ONCE

    def _on_finalized(self, task: "ctypes._Pointer[Proc]") -> int:
        self._member.finalized(task[0].rank)
        return libpmix.DONE_AT_ONCE

    def _on_abort(self, task: "ctypes._Pointer[Proc]", _: int, code: int) -> int:
        self._member.aborted(task[0].rank, code)
        return libpmix.DONE_AT_ONCE

    def _on_log(
        self,
        _task: int,
        entries: "ctypes._Pointer[libpmix.Info]",
        count: int,
        _directives: int,
        _directive_count: int,
        done: Any,
        context: int,
    ) -> None:
        """Open MPI 5 sends its error messages this way."""
        for entry in (entries[place] for place in range(count)):
            if entry.key in (b"pmix.log.stderr", b"pmix.log.stdout") and entry.value.type == STRING:
                with contextlib.suppress(OSError):
                    write_all(2, entry.value.data.string or b"")
        if done:  # It takes a lock that the caller holds.
            threading.Thread(target=done, args=[libpmix.SUCCESS, context], daemon=True).start()

    def _on_fence(
        self,
        tasks: "ctypes._Pointer[Proc]",
        count: int,
        _infos: int,
        _info_count: int,
        address: int,
        size: int,
        deliver: Any,
        context: int,
    ) -> int:
        ranks = sorted({tasks[place].rank for place in range(count)})
        whole = ranks[-1] >= self._plan.size or len(ranks) == self._plan.size  # The wildcard.
        self._member.gather(
            "pmix",
            None if whole else ranks,
            ctypes.string_at(address, size) if size else b"",
            lambda gathered: self._deliver(b"".join(gathered), deliver, context),
        )
        return libpmix.SUCCESS

    def _on_fetch(
        self, task: "ctypes._Pointer[Proc]", _infos: int, _count: int, deliver: Any, context: int
    ) -> int:
        if task[0].nspace != self._name or task[0].rank >= self._plan.size:
            return libpmix.NOT_FOUND
        self._member.ask(task[0].rank, lambda data: self._deliver(data, deliver, context))
        return libpmix.SUCCESS

    def _deliver(self, data: bytes | None, deliver: Any, context: int) -> None:
        """The library reads the data later, on its own thread."""
        status, ticket = libpmix.NOT_FOUND if data is None else libpmix.SUCCESS, next(self._tickets)
        self._lent[ticket] = data = data or b""
        deliver(status, data or None, len(data), context, self._release, ticket)

    def _on_released(self, ticket: int) -> None:
        self._lent.pop(ticket, None)

    def _look_up(self, rank: int, answered: Answered) -> None:
        self._lookups[ticket := next(self._tickets)] = answered
        task = ctypes.byref(Proc(self._name, rank))
        if self._library.PMIx_server_dmodex_request(task, self._found, ctypes.c_void_p(ticket)):
            self._lookups.pop(ticket)(None)

    def _on_found(self, status: int, address: int, size: int, ticket: int) -> None:
        self._lookups.pop(ticket)(None if status else ctypes.string_at(address or 0, size))

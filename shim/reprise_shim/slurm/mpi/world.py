"""One `srun`'s part in making a world: hosting the exchange, and serving its node's tasks."""

import contextlib
import json
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from subprocess import Popen

from reprise_core.linux import processes
from reprise_proto.errors import RepriseError
from reprise_shim.slurm import allocation, courier
from reprise_shim.slurm.mpi import libpmix
from reprise_shim.slurm.mpi.exchange import Exchange
from reprise_shim.slurm.mpi.member import Member
from reprise_shim.slurm.mpi.plan import Plan
from reprise_shim.slurm.mpi.pmi import PmiServer
from reprise_shim.slurm.mpi.pmix import PmixServer

_LAST_WORDS_SECONDS = 1
"""Often all tasks fail alike, and only one says why."""
_SAVING_SECONDS = 30
"""Tasks that were sent a signal may be saving their state, and not all are as quick."""


class World:
    """It starts no thread before `open`, so that its owner can fork until then."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        self._variables = variables
        self._token = variables.get(courier.TOKEN, "").encode()
        self._exchange: Exchange | None = None
        self._listener: socket.socket | None = None
        self._address: tuple[str, int] | None = None
        self._place: int | None = None
        self._member: Member | None = None
        self._pmi: PmiServer | None = None
        self._pmix: PmixServer | None = None
        self._ranks: dict[int, int] = {}
        self._places: dict[int, int] = {}
        self._patience = _LAST_WORDS_SECONDS
        self._all_started = threading.Event()

    @classmethod
    def hosted(
        cls, plan: Plan, place: int | None, variables: Mapping[str, str], say: Callable[[str], None]
    ) -> "World":
        """For the first `srun`. `place` is None if its own node has no tasks."""
        world = cls(variables)
        world._exchange, world._place = Exchange(plan, world._token, say), place
        if len(plan.nodes) > (place is not None):
            world._listener = socket.create_server(("", 0), backlog=socket.SOMAXCONN)
        return world

    @classmethod
    def joined(cls, invitation: str, variables: Mapping[str, str]) -> "World":
        world = cls(variables)
        host, port, world._place = json.loads(invitation)
        world._address = (host, port)
        return world

    def invitation(self, place: int) -> str:
        """In a forked child that stands for that node, which gives up the listener."""
        assert self._listener
        with self._listener as listener:
            address = self._variables["SLURM_SRUN_COMM_HOST"], listener.getsockname()[1]
        return json.dumps([*address, place])

    def open(self, program: str, stack: contextlib.ExitStack) -> None:
        with _signals_blocked():
            if self._exchange and self._listener:
                self._exchange.listen(self._listener)
            if self._place is None:
                return
            self._member = member = Member(self._connect(), self._token, self._place, self._end)
            stack.callback(member.leave)
            offer = member.plan.offer
            if offer.pmi:
                self._pmi = PmiServer(member)
            if offer.pmix and (library := libpmix.load(program, self._variables)):
                folder = self._variables[allocation.FOLDER]
                self._pmix = stack.enter_context(PmixServer.started(library, member, folder))
            elif offer.needs_pmix:
                raise RepriseError(
                    f"the MPI type is pmix, and {libpmix.NAME} is nowhere to be found.",
                    "Put its folder in LD_LIBRARY_PATH, use --mpi=pmi2 for MPICH, or use mpirun.",
                )

    def start(
        self, rank: int, start: Callable[[Mapping[str, str], Sequence[int]], Popen[bytes]]
    ) -> Popen[bytes]:
        """`start` takes the task's further variables and descriptors."""
        added = self._pmix.variables(rank) if self._pmix else {}
        added |= {name: self._variables.get(name, value) for name, value in self._for_mpich()}
        if self._pmi:
            with self._pmi.connection(rank) as connection:
                task = start(added | self._pmi.variables(rank), [connection.fileno()])
        else:
            task = start(added, [])
        self._ranks[task.pid] = rank
        return task

    def all_started(self, elsewhere: Mapping[int, int]) -> None:
        """`elsewhere` has the place for which each other child stands, by its pid."""
        self._places = dict(elsewhere)
        self._all_started.set()

    def signalled(self) -> None:
        self._patience = _SAVING_SECONDS

    def exited(self, pid: int, status: int) -> None:
        if self._exchange and pid in self._places:
            self._exchange.expect_no_longer(self._places.pop(pid))
        elif self._member and pid in self._ranks:
            rank = self._ranks.pop(pid)
            self._member.exited(rank, status)
            if self._pmi:
                self._pmi.exited(rank)

    @property
    def status(self) -> int:
        """That of the first failure, which says more than those of the tasks killed for it."""
        judge = self._exchange or self._member
        return judge.status if judge else 0

    def _for_mpich(self) -> Iterator[tuple[str, str]]:
        """Defaults, without which it would fail."""
        if self._pmi and self._pmix:  # Offered both, MPICH 5 will not choose.
            yield "MPIR_CVAR_PMI_VERSION", "1"
        spans_nodes = self._member and len(self._member.plan.nodes) > 1
        if spans_nodes and not os.path.exists("/sys/class/net/job0"):  # UCX looks only there.
            yield "MPIR_CVAR_CH4_NETMOD", "ofi"
            yield "FI_PROVIDER", "tcp"  # It would take `sockets`, which now and then hangs.
        if self._pmi and not self._token:  # A job on one node leaves its address when it moves.
            yield from ((name, "lo") for name in ("FI_TCP_IFACE", "FI_SOCKETS_IFACE"))

    def _connect(self) -> socket.socket:
        if self._exchange:
            own, hosts = socket.socketpair()
            self._exchange.admit(hosts)
            return own
        assert self._address
        try:
            return socket.create_connection(self._address)
        except OSError as error:
            raise RepriseError(f"cannot reach the step's first srun: {error}.") from None

    def _end(self) -> None:
        def kill() -> None:
            self._all_started.wait()
            for pid in list(self._ranks):
                _kill_tree(pid)

        timer = threading.Timer(self._patience, kill)
        timer.daemon = True
        timer.start()


def _kill_tree(pid: int) -> None:
    """The task may be a shell, and the MPI program its child."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, signal.SIGSTOP)
        for child in processes.children(pid):
            _kill_tree(child)
        os.kill(pid, signal.SIGKILL)


@contextlib.contextmanager
def _signals_blocked() -> Iterator[None]:
    """Threads inherit this. A signal that one of them took would not wake the main one."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, (*courier.FORWARDED, signal.SIGALRM))
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)

"""PMI's two wire protocols and the exchange, with the test in the tasks' place."""

import queue
import socket

import pytest

from reprise_proto.errors import RepriseError
from reprise_shim.slurm.mpi.choice import Offer
from reprise_shim.slurm.mpi.exchange import Exchange
from reprise_shim.slurm.mpi.member import Member
from reprise_shim.slurm.mpi.plan import Plan
from reprise_shim.slurm.mpi.pmi import PmiServer
from reprise_shim.slurm.mpi.pmi_wire import process_mapping

pytestmark = [pytest.mark.mpi, pytest.mark.timeout(20)]

PLAN = Plan("step", Offer(pmi=True), ["a", "b"], [[0, 1], [2]])
TOKEN = b"secret"


class Step:
    def __init__(self):
        self.said, self.ended = queue.SimpleQueue(), queue.SimpleQueue()
        self.exchange = Exchange(PLAN, TOKEN, self.said.put)
        self.members = [self.join(place) for place in (0, 1)]
        self.servers = [PmiServer(member) for member in self.members]
        self.tasks = [self.servers[p].connection(rank) for rank, p in enumerate(PLAN.places())]

    def join(self, place, token=TOKEN):
        own, hosts = socket.socketpair()
        self.exchange.admit(hosts)
        return Member(own, token, place, lambda: self.ended.put(place))

    def tell(self, rank, text):
        framed = text.endswith(";")
        self.tasks[rank].sendall((f"{len(text):6}{text}" if framed else f"{text}\n").encode())

    def hear(self, rank):
        return self.tasks[rank].recv(4096).decode()

    def ask(self, rank, text):
        self.tell(rank, text)
        return self.hear(rank)

    def begin(self, *ranks):
        for rank in ranks:
            self.ask(rank, "cmd=init pmi_version=1 pmi_subversion=1")

    def exit(self, rank, status):
        place = PLAN.places()[rank]
        self.members[place].exited(rank, status)
        self.servers[place].exited(rank)

    def fails(self, status, why):
        assert why in self.said.get()
        assert {self.ended.get(), self.ended.get()} == {0, 1}
        assert [each.status for each in (self.exchange, *self.members)] == [status] * 3


@pytest.fixture
def step():
    made = Step()
    yield made
    for task in made.tasks:
        task.close()
    for member in made.members:
        member.leave()


def test_pmi_1(step):
    greeting = step.ask(0, "cmd=init pmi_version=1 pmi_subversion=2")
    assert greeting == "cmd=response_to_init rc=0 pmi_version=1 pmi_subversion=1\n"
    assert step.ask(0, "cmd=get_universe_size") == "cmd=universe_size rc=0 size=3\n"
    mapping = step.ask(2, "cmd=get kvsname=step key=PMI_process_mapping")
    assert mapping == "cmd=get_result rc=0 value=(vector,(0,1,2),(1,1,1))\n"
    for value in ("a=b", r"c\ d"):
        assert step.ask(0, f"cmd=put kvsname=step key={value[0]} value={value}").endswith("rc=0\n")
        assert "rc=-1" in step.ask(2, f"cmd=get kvsname=step key={value[0]}")
        for rank in range(3):
            step.tell(rank, "cmd=barrier_in")
        assert {step.hear(rank) for rank in range(3)} == {"cmd=barrier_out rc=0\n"}
        assert step.ask(2, f"cmd=get kvsname=step key={value[0]}").endswith(f" value={value}\n")


def test_pmi_2(step):
    assert "pmi_version=2" in step.ask(1, "cmd=init pmi_version=2 pmi_subversion=0")
    assert ";rank=1;size=3;" in step.ask(1, "cmd=fullinit;pmirank=1;threaded=FALSE;")
    assert step.ask(1, "cmd=job-getid;thrid=9;") == (
        "47    cmd=job-getid-response;thrid=9;rc=0;jobid=step;"
    )
    step.ask(2, "cmd=kvs-put;key=k;value=a;;b c;")
    for rank in range(3):
        step.tell(rank, "cmd=kvs-fence;")
    assert all("kvs-fence-response" in step.hear(rank) for rank in range(3))
    assert step.ask(0, "cmd=kvs-get;key=k;").endswith("found=TRUE;value=a;;b c;")
    step.tell(0, "cmd=info-getnodeattr;key=n;wait=TRUE;")
    step.ask(1, "cmd=info-putnodeattr;key=n;value=v;")
    assert step.hear(0).endswith("value=v;")
    assert step.ask(2, "cmd=info-getnodeattr;key=n;wait=FALSE;").endswith("found=FALSE;")


@pytest.mark.parametrize(
    ("text", "status", "why"),
    [
        ("cmd=abort exitcode=7", 7, "task 2 has aborted with code 7"),
        ("cmd=abort exitcode=256", 1, "code 256"),
        ("cmd=abort;isworld=TRUE;msg=no;", 1, "aborted"),
        ("mcmd=spawn", 1, "asked PMI for 'spawn'"),
        ("nonsense", 1, "asked PMI for ''"),
    ],
)
def test_requests_that_end_the_world(step, text, status, why):
    step.tell(2, text)
    step.fails(status, why)


def test_a_task_that_left_before_another_began(step):
    step.exit(2, 0)
    step.begin(0)
    step.fails(1, "task 2 has ended with status 0 before MPI_Init")


def test_a_task_that_dies_among_the_others(step):
    step.begin(0, 1, 2)
    step.exit(1, 139)
    step.fails(139, "before MPI_Finalize")


@pytest.mark.parametrize(("gone", "waiting"), [(1, [0]), (2, [0, 1])])
def test_a_barrier_that_cannot_end(step, gone, waiting):
    step.begin(0, 1, 2)
    step.exit(gone, 0)
    for rank in waiting:
        step.tell(rank, "cmd=barrier_in")
    step.fails(1, "has ended while others wait for it")


def test_a_node_that_is_lost(step):
    step.begin(0, 2)  # Its own word that the world has begun comes before its end.
    step.members[1].leave()
    step.fails(1, "the tasks on b are lost")


@pytest.mark.parametrize("uses_mpi", [False, True])
def test_a_failure_outside_mpi_ends_nothing(step, uses_mpi):
    for rank in range(3 * uses_mpi):
        step.begin(rank)
        step.ask(rank, "cmd=finalize")
    for rank in range(3):
        step.exit(rank, 3)
    for member in step.members:
        member.leave()
    assert step.exchange.status == 0


def test_a_wrong_token_is_turned_away(step):
    with pytest.raises((RepriseError, ConnectionError)):
        step.join(1, b"public")


@pytest.mark.parametrize(
    ("places", "mapping"),
    [
        ([0, 0], "(vector,(0,1,2))"),
        ([0, 0, 1, 1, 2], "(vector,(0,2,2),(2,1,1))"),
        ([0, 1, 2] * 500 + [0], "(vector,(0,3,1))"),
        ([0, 1, 0, 0], "(vector,(0,2,1),(0,1,2))"),
        ([0, 1] * 500 + [1], None),
    ],
)
def test_the_process_mapping(places, mapping):
    assert process_mapping(places) == mapping

"""The state machine, against any order of requests, failures, deaths and restarts."""

import math
from collections import Counter

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from reprise_agent.history.claim import Superseded
from reprise_agent.runs import messages as m
from reprise_agent.runs.state import Activity, State, step
from reprise_core.linux.processes import Process
from reprise_proto.errors import RepriseError
from reprise_proto.problems import to_problem
from reprise_proto.v1.agent_pb2 import ReleaseRequest, ReleaseResponse
from reprise_proto.v1.worker_pb2 import Outcome, Run

TROUBLE = RepriseError("it failed.")
STOPPED = ReleaseResponse.ENDING_STOPPED


def rarely(one_in):
    return st.integers(1, one_in).map(lambda number: number == one_in)


class World(RuleBasedStateMachine):
    """Plays the callers, the workers, the slots and the store."""

    def __init__(self):
        super().__init__()
        self.now, self.count = 1.0, 0
        self.state = State(Run(), last_attempt=self.now)
        self.unanswered = {}
        self.replies = Counter()
        self.in_hand = None
        self.awaiting_slot = []
        self.read_stop = None
        """What the worker has read in the journal, once it has."""
        self.evicted = self.may_be_killed = False

    def send(self, event):
        self.now += 1
        if isinstance(event, m.Request):
            self.unanswered[event.id] = event
        given = self.state.entry.SerializeToString()
        before, (self.state, effects) = self.state, step(self.state, event, self.now)
        assert before.entry.SerializeToString() == given, "step is pure"
        for effect in effects:
            match effect:
                case m.Reply(request_id, _):
                    self.replies[request_id] += 1
                    del self.unanswered[request_id]
                case m.AwaitSlot(request):
                    self.awaiting_slot.append(request.id)
                case m.Kill():
                    assert self.may_be_killed, "nothing kills a job unasked"
                case m.StartWorker() | m.AwaitWorker() | m.Undo() | m.Conclude() | m.Record():
                    assert self.in_hand is None, "one thing at a time"
                    self.in_hand = effect

    def new_id(self):
        self.count += 1
        return str(self.count)

    def stops_asked(self):
        asked = (r for r in self.unanswered.values() if isinstance(r, m.Checkpoint) and r.stop)
        return [request.stop for request in asked if not self.state.outcome(request.id)]

    @rule()
    def attach(self):
        self.send(m.Attached(Process(7, 7)))

    @rule(reason=st.sampled_from(["request", "periodic", "ahead"]), follows=rarely(4))
    def ask_for_a_checkpoint(self, reason, follows):
        self.send(m.Checkpoint(self.new_id(), reason, None, follows))

    @rule()
    def ask_for_a_trial(self):
        self.send(m.Trial(self.new_id()))

    @rule(reason=st.sampled_from(["request", *m.EVICTIONS]), left=st.integers(1, 99))
    def ask_for_a_stop(self, reason, left):
        by = self.now + left if reason in m.EVICTIONS else math.inf
        self.send(m.Checkpoint(self.new_id(), reason, m.Stop(reason, by)))

    @precondition(lambda self: self.unanswered)
    @rule()
    def ask_again(self):
        self.send(next(iter(self.unanswered.values())))

    @rule(how=st.sampled_from(["exit", "shim dies", "rival", "peer", *["nothing"] * 12]))
    def end_otherwise(self, how):
        self.may_be_killed |= how in ("shim dies", "rival", "peer")
        if how == "rival":
            self.send(m.Superseded(Superseded("another copy.")))
        elif how == "peer":
            self.send(m.PeerLost(self.new_id(), TROUBLE))
        elif how != "nothing":
            told = ReleaseRequest(exit_status=0) if how == "exit" else ReleaseRequest()
            self.send(m.Release(self.new_id(), told))

    @precondition(lambda self: self.awaiting_slot)
    @rule(refused=rarely(3))
    def answer_for_a_slot(self, refused):
        self.send(m.SlotAnswered(self.awaiting_slot.pop(0), TROUBLE if refused else None))

    @precondition(lambda self: isinstance(self.in_hand, m.StartWorker) and self.read_stop is None)
    @rule()
    def the_worker_reads_the_journal(self):
        self.read_stop = self.state.stop.reason if self.state.stop else ""

    @precondition(lambda self: self.in_hand)
    @rule(fails=st.booleans(), unsettled=rarely(4))
    def come_back(self, fails, unsettled):
        effect, self.in_hand = self.in_hand, None
        match effect:
            case m.StartWorker(request):
                self.send(m.WorkerEnded(self._outcome(request, fails), unsettled))
            case m.Conclude():
                self.send(m.Concluded())
            case m.Record():
                self.send(m.Recorded(TROUBLE if fails else None))
            case _:
                self.send(m.WorkerEnded(Outcome(), unsettled))

    def _outcome(self, request, fails):
        if self.read_stop is None:
            self.the_worker_reads_the_journal()
        stop, self.read_stop = self.read_stop, None
        if isinstance(request, m.Trial):
            problem = to_problem(TROUBLE) if fails else None
            return Outcome(operation_id=request.id, tried=True, problem=problem)
        if fails:
            return Outcome(operation_id=request.id, problem=to_problem(TROUBLE))
        outcome = Outcome(operation_id=request.id, ending=STOPPED if stop else 0)
        outcome.checkpoint.reason = stop or request.reason
        if stop and not self.state.over:
            assert self.stops_asked(), "nothing stops a job unasked"
            self.evicted = any(asked.requeue for asked in self.stops_asked())
            self.may_be_killed = True
        return outcome

    @precondition(lambda self: not isinstance(self.in_hand, m.StartWorker))
    @rule(restarts=rarely(5))
    def restart_the_agent(self, restarts):
        if restarts:
            stop = self.state.stop.reason if self.state.stop else ""
            self.state = State(self.state.entry, last_attempt=self.now)
            self.unanswered, self.in_hand, self.awaiting_slot = {}, None, []
            self.send(m.TakenOver(stop))

    @invariant()
    def a_stop_is_requeued_if_and_only_if_it_was_an_eviction(self):
        if self.state.entry.ending.ending == STOPPED:
            assert self.state.entry.ending.requeue == self.evicted

    @invariant()
    def the_journal_has_the_earliest_deadline_that_still_stands(self):
        if self.state.running and self.state.activity is not Activity.RECOVERING:
            earliest = min((stop.by for stop in self.stops_asked()), default=math.inf)
            assert (self.state.entry.evicted_by or math.inf) == earliest
            assert bool(self.state.stop) == bool(self.stops_asked())

    @invariant()
    def a_stop_never_waits_for_a_slot(self):
        assert not (self.state.activity is Activity.QUEUED and self.stops_asked())

    def teardown(self):
        """Every request gets one reply, once all that is under way has come back."""
        self.attach()
        for _ in range(4 * self.count + 9):
            if self.in_hand:
                self.come_back(fails=False, unsettled=False)
            elif self.awaiting_slot:
                self.answer_for_a_slot(refused=False)
        assert self.unanswered == {}
        assert set(self.replies.values()) <= {1}


TestWorld = World.TestCase
TestWorld.settings = settings(
    derandomize=True, max_examples=200, stateful_step_count=40, deadline=None, database=None
)

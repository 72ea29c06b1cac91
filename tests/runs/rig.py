"""A real registry and its runs, with a worker and a store that the test plays."""

import queue
import subprocess
import threading
import time
from concurrent.futures import Future
from pathlib import Path
from types import SimpleNamespace

from reprise_agent.journal import Journal, identity_of
from reprise_agent.runs.node import Node
from reprise_agent.runs.registry import Registry
from reprise_agent.runs.state import Activity
from reprise_core.linux.processes import Process
from reprise_core.settings import Settings
from reprise_proto.errors import RepriseError
from reprise_proto.problems import to_problem
from reprise_proto.v1 import worker_pb2
from reprise_proto.v1.agent_pb2 import ReleaseResponse
from testbed import wait_until

PATIENCE = 20


def in_thread(call, *arguments, **options):
    future = Future()

    def act():
        try:
            future.set_result(call(*arguments, **options))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=act, daemon=True).start()
    return future


class Worker:
    """In mid-dump, until the test ends it."""

    def __init__(self, order):
        self.order, self.journal = order, Journal(Path(order.folder))
        self.ended = threading.Event()

    def commit(self):
        stop = self.journal.stop()
        outcome = worker_pb2.Outcome(ending=ReleaseResponse.ENDING_STOPPED if stop else 0)
        outcome.checkpoint.sequence = 1
        outcome.checkpoint.reason = stop or self.order.checkpoint.reason
        self._end(outcome)

    def fail(self):
        self._end(worker_pb2.Outcome(problem=to_problem(RepriseError("CRIU failed."))))

    def _end(self, outcome):
        outcome.operation_id = self.order.operation_id
        self.journal.save_outcome(outcome)
        self.ended.set()


class Claim:
    def __init__(self):
        self.beats = 0
        self.released = []

    def beat(self):
        self.beats += 1
        return []

    def release(self, **facts):
        self.released.append(facts)

    def collect(self):
        pass


class Rig:
    def __init__(self, folder):
        self.folder = folder
        self.node = Node(Settings(runtime_dir=folder, heartbeat="0.2s"), folder)
        self.node.workers = SimpleNamespace(carry_out=self._carry_out, warm_up=lambda: None)
        self.node.configure = lambda _: None
        self.node.catalog = lambda store, _: SimpleNamespace(open=self._open)
        self.registry = Registry(self.node, folder / "runs")
        self.claims, self.hanging = {}, {}
        self._workers, self._processes = queue.SimpleQueue(), []

    def left_running(self, name):
        """By the agent before this one. `registry.recover` takes it over."""
        self.claims[name] = Claim()
        entry = worker_pb2.Run(claim_id="claim", registered=time.monotonic())
        entry.request.run_id = entry.request.job.name = name
        entry.request.job.store, entry.request.pacing.grace_seconds = str(self.folder), 30
        for process in (entry.shim, entry.init):
            self._processes.append(subprocess.Popen(["sleep", "600"]))
            process.CopyFrom(identity_of(Process.find(self._processes[-1].pid)))
        (journal := Journal(self.folder / "runs" / name)).folder.mkdir(parents=True)
        journal.save_run(entry)

    def running(self):
        self.left_running("job")
        self.registry.recover()
        (run,) = self.registry.runs
        run.set_deadline(None)
        wait_until(lambda: run.state.activity is Activity.IDLE, PATIENCE, "the takeover")
        return run

    def next_worker(self):
        return self._workers.get(timeout=PATIENCE)

    def beats(self, name="job"):
        """Waits for some more."""
        claim, before = self.claims[name], self.claims[name].beats
        wait_until(lambda: claim.beats > before + 3, PATIENCE, f"heartbeats of {name}")

    def close(self):
        for answers in self.hanging.values():
            answers.set()
        for process in self._processes:
            process.kill()
            process.wait()

    def _open(self, name):
        if name in self.hanging:
            self.hanging[name].wait()
        return SimpleNamespace(held=lambda *_: self.claims[name], folder=SimpleNamespace(name=name))

    def _carry_out(self, order, descriptors, on_event):
        self._workers.put(worker := Worker(order))
        worker.ended.wait()
        return 0

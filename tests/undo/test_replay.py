"""The real library and recorder under random programs, without CRIU, and so many times over.

The tree is noted where a checkpoint would be, and must be the same again once the logs are undone:
also if the undoing is cut short, or taken back.
"""

import contextlib
import os
import random
import signal
import sys
import time
from functools import partial
from types import SimpleNamespace

import psutil
import pytest

from reprise_agent.files.last_run import LastRun
from reprise_agent.files.undo.edits import Edits, Evidence
from reprise_agent.files.undo.plan import STEPS, Planner, carry_out, take_step
from reprise_agent.files.undo.records import Log, read_log
from reprise_agent.files.undo.replay import Replay
from reprise_agent.files.undo.table import table_of
from reprise_agent.files.undo.tree import Tree
from reprise_agent.files.undone import Undone
from reprise_agent.files.view import View, view_of
from reprise_agent.linux.credentials import User
from reprise_core.linux.native import UNDO_LIBRARY
from reprise_core.linux.processes import Process
from reprise_proto.v1.undo_pb2 import UndoPlan
from reprise_shim import launch
from testbed import wait_until
from tests.undo.crashes import PROGRAMS, give, tree

KEY, PHASES = bytes(range(32)), 4


class Cut(BaseException):
    pass


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    give(SimpleNamespace(folder=(folder := tmp_path_factory.mktemp("bare"))), "bare.c")
    return folder / "bare"


@contextlib.contextmanager
def recorded(command, folder):
    """Yields its init, and then its recorder."""
    (control, kept), (_, status), null = os.pipe(), (reports := os.pipe()), os.open("/dev/null", 2)
    with contextlib.chdir(folder):
        fds = {0: null, 1: null, 2: 2, 3: control, 4: status}
        init = launch.start_init(command, fds, ["-s", "-r", str(UNDO_LIBRARY)])
    try:
        yield Process.find(init.pid), init.child
    finally:
        for fd in (control, kept, *reports, null):
            os.close(fd)
        os.waitpid(init.child, 0)


def _is_between_calls(init, table):
    """A real checkpoint has a gate for that."""
    (program,) = psutil.Process(init.pid).children()
    return program.status() == psutil.STATUS_SLEEPING and not table.has_changes_in_flight


def crashed_program(top, seed, bare):
    """Returns the logs, and the tree at the beginning of each."""
    chance, case, home = random.Random(seed), top / f"case-{seed}", top / "log"
    home.mkdir()
    (top / "unmapped").touch()
    program = [sys.executable, "-IS", PROGRAMS / "operations.py", seed, PHASES + 99, 0.0005]
    trees, logs = [], []
    with (
        recorded(list(map(str, [bare] * (seed % 2) + program)), top) as (init, recorder),
        table_of(init, User.current()) as table,
    ):
        for phase in range(PHASES):
            (top / f"go-{phase}").touch()
            wait_until((top / f"done-{seed}-{phase}").exists, 60, "a phase")
            wait_until(partial(_is_between_calls, init, table), 60, "its last call to end")
            if phase == 1 or (phase and chance.random() < 0.5):
                (home / str(phase)).touch()
                texts = {"key": KEY, "name": b"%d" % phase, "home": bytes(home)}
                table.begin(phase, texts, {"known": [bytes(home)], "ignored": []})
                trees.append(tree(case))
                logs.append(Log(bytes(home / str(phase)), phase, 0))
        (top / f"go-{PHASES}").touch()
        time.sleep(0.02 + chance.random() / 20)  # Not a wait: any moment will do.
        if chance.random() < 0.5:  # The node is lost, and with it what the recorder has deferred.
            victims = [psutil.Process(recorder), *psutil.Process(recorder).children(True)]
            for number in (signal.SIGSTOP, signal.SIGKILL):
                for victim in victims:
                    victim.send_signal(number)
            psutil.wait_procs(victims[2:], 0)
            wait_until(
                lambda: not any(Process.find(victim.pid) for victim in victims), 60, "the end"
            )
        assert table.report() is None
    first = chance.randrange(len(logs))
    return logs[first:], trees[first]


def plan_for(view, logs, ended_by=None):
    for log in logs:
        read_log(view, log, KEY)
    files, evidence = Tree(view), Evidence(view, LastRun(True, ended_by or time.time()), {}, {})
    with Edits(files, evidence) as edits:
        replay = Replay(files, edits, evidence)
        replay.run(logs)
    assert replay.conflicts == {}
    plan = UndoPlan()
    Planner(view, Undone(view, None, lambda _: None), plan, b"work").fill(files)
    return plan


@contextlib.contextmanager
def cut_short(chance, monkeypatch):
    """After a random number of the view's calls, as if the worker were killed."""
    left, real = chance.randrange(300), View.do

    def do(*arguments, **options):
        nonlocal left
        if (left := left - 1) < 0:
            raise Cut
        return real(*arguments, **options)

    with monkeypatch.context() as patch, contextlib.suppress(Cut):
        patch.setattr(View, "do", do)
        yield


def try_seed(top, seed, bare, monkeypatch):
    logs, wanted = crashed_program(top, seed, bare)
    chance, case = random.Random(seed), top / f"case-{seed}"
    found = tree(case)
    with view_of(os.getpid(), User.current()) as view:
        plan = plan_for(view, logs)
        assert tree(case) == found
        with cut_short(chance, monkeypatch):
            carry_out(view, plan, STEPS, lambda _: None)
        if plan.steps_done < STEPS:
            take_step(view, plan, forward=False)
        carry_out(view, plan, 0, lambda _: None)
        assert tree(case) == found
        with cut_short(chance, monkeypatch):
            carry_out(view, plan, STEPS, lambda _: None)
        carry_out(view, plan, STEPS, lambda _: None)
    assert tree(case) == wanted


@pytest.mark.parametrize(
    "seed", [*range(12), *(pytest.param(n, marks=pytest.mark.slow) for n in range(12, 300))]
)
def test_the_tree_goes_back(tmp_path, seed, bare, monkeypatch):
    try_seed(tmp_path, seed, bare, monkeypatch)


@pytest.mark.parametrize(
    "changes",
    [
        "[append() for _ in range(3)]; time.sleep(0.2); burst(); os.pwrite(log, b'X', 4)",
        "os.rmdir('folder'); os.mkdir('folder'); os.mknod('folder/new')",
        "open('new', 'a').write('x'); time.sleep(0.2); burst(); open('new', 'w').write('yx')",
        "append(); open('new', 'w').write('x'); time.sleep(0.2); burst(); os.unlink('new');"
        "os.link('log', 'new')",
        "append(); time.sleep(0.2); burst(); os.link('log', 'alias')",
        "os.mknod('new'); append(); time.sleep(0.2); burst(); os.unlink('new');"
        "os.link('log', 'new')",
        "os.mkdir('new'); append(); time.sleep(0.2); burst(); os.link('log', 'new/alias')",
        "os.mknod('new'); ctypes.CDLL(None).renameat2(-100, b'log', -100, b'new', 2); burst();"
        "os.rename('log', 'newer')",
        "os.unlink('link'); os.symlink('other', 'link')",
        "os.close(log); os.rename('log', 'moved'); os.unlink('moved'); append()",
    ],
)
def test_a_node_is_lost_right_after_a_change_in_a_burst(tmp_path, changes):
    (case := tmp_path / "case").mkdir(), (home := tmp_path / "log").mkdir()
    (case / "folder").mkdir(), (case / "log").write_text("0\n"), (case / "link").symlink_to("log")
    (home / "1").touch()
    wanted = tree(case)
    program = f"""if True:
        import ctypes, os, pathlib, signal, time
        def append(): open("log", "a").write("1\\n")
        def burst(): [os.mknod(f"burst-{{time.time_ns()}}") for _ in range(200)]
        log = os.open("log", os.O_WRONLY)
        while not os.path.exists("../go"): time.sleep(0.02)
        recorder = int(pathlib.Path("../go").read_text())
        burst(); {changes}
        os.kill(recorder, signal.SIGKILL)
    """
    with (
        recorded([sys.executable, "-ISc", program], case) as (init, recorder),
        table_of(init, User.current()) as table,
    ):
        texts = {"key": KEY, "name": b"1", "home": bytes(home)}
        table.begin(1, texts, {"known": [bytes(home)], "ignored": []})
        (tmp_path / "draft").write_text(str(recorder))
        (tmp_path / "draft").rename(tmp_path / "go")
        assert init.wait(60)
    with view_of(os.getpid(), User.current()) as view:
        plan = plan_for(view, [first := Log(bytes(home / "1"), 1, 0)], ended_by := time.time())
        time.sleep(0.1)  # Not a wait: a restore that fails, well after the job's end.
        carry_out(view, plan, STEPS, lambda _: None)
        assert tree(case) == wanted
        carry_out(view, plan, 0, lambda _: None)
        for folder in plan.work_folders:
            view.remove_tree(folder)
        log = Log(first.path, 1, 0, unrecorded=first.unrecorded)
        plan = plan_for(view, [log], ended_by)
        carry_out(view, plan, STEPS, lambda _: None)
    assert log.lost_tail
    assert tree(case) == wanted

"""Ways to spoil the campaign's agents and workers on purpose. Its checks must catch each."""

import os
from types import SimpleNamespace


def unsynced_packs():
    real = os.fsync
    os.fsync = lambda fd: "/packs/" in os.readlink(f"/proc/self/fd/{fd}") or real(fd)


def unsynced_files():
    from reprise_agent.files import written

    written.Written.flush = lambda _: None


def unsynced_results():
    from reprise_agent.runs import effects

    effects.flush_results = lambda *_: None


def forgotten_keeper():
    from reprise_agent.journal import Journal

    Journal.save_keeper = lambda *_: None


def no_rollback():
    from reprise_agent.files.undo.replay import Replay

    Replay.run = lambda *_: None


def no_thaw():
    from reprise_agent.journal import Journal

    Journal.needs_undoing = lambda _: False


def unchecked_claim():
    from reprise_agent.history import records
    from reprise_agent.history.claim import Claim

    Claim._own_record = lambda claim: records.newest(claim.folder)


def unswept_packs():
    from reprise_agent.history import claim
    from reprise_agent.store.protocol import UNFINISHED

    real = claim.garbage
    claim.garbage = lambda *facts: [name for name in real(*facts) if UNFINISHED not in name]


def unswept_drafts():
    from reprise_agent.files.changes import Changes

    Changes.new_draft = lambda _, folder: b"%s/.reprise-%d" % (folder, os.getpid())


def lasting_scratch():
    from reprise_agent.sandbox import host

    real = host.on_node
    host.on_node = lambda _, contents: real("/run/reprise/criu", contents)


def unnoticed_thaw():
    from reprise_agent.worker import checkpoint
    from reprise_core.linux import processes

    itself = SimpleNamespace(tracer=lambda _: processes.Process.find(os.getpid()))
    checkpoint.processes = SimpleNamespace(**vars(processes) | vars(itself))


def forgotten_run():
    from reprise_agent.journal import Journal

    Journal.may_have_run = lambda _: False


def no_second_try():
    from reprise_agent.worker import restore

    restore.Again = type("Never", (Exception,), {"of": staticmethod(lambda error: error)})


def leaked_descriptor():
    from reprise_agent.runs.workers import Workers

    real = Workers.carry_out
    Workers.carry_out = lambda *arguments: os.dup(2) and real(*arguments)

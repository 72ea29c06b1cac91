"""What a restore may do to a file, over every case."""

import itertools
import stat

from reprise_agent.files.verdict import Action, Found, Since, decide
from reprise_proto.v1.process_pb2 import SavedFile

ROLES = (SavedFile.ROLE_OWN, SavedFile.ROLE_READ, SavedFile.ROLE_NEARBY)
ALTERING = (Action.CUT, Action.REWRITE)


def cases():
    for role, found, *facts in itertools.product(ROLES, Found, *[(False, True)] * 9):
        held, local, scratch, appending, shared, *since = facts
        file = SavedFile(role=role, mode=stat.S_IFREG, local=local, shared=shared and appending)
        file.stream, file.in_shared_scratch = "copy" if held or local else "", local and scratch
        file.in_use = role != SavedFile.ROLE_NEARBY
        file.at_end = file.appending = appending and role == SavedFile.ROLE_OWN
        yield file, found, Since(*since), decide(file, found, Since(*since))


def test_a_file_that_the_job_only_reads_is_never_altered():
    assert not [c for c in cases() if c[0].role == SavedFile.ROLE_READ and c[3] in ALTERING]


def test_contents_come_only_from_a_copy():
    needs_copy = (Action.CREATE, Action.REWRITE, Action.COPY_PRIVATELY)
    assert not [c for c in cases() if c[3] in needs_copy and not c[0].stream]


def test_what_others_appended_is_never_cut():
    for file, found, since, action in cases():
        if file.appending and found is Found.GROWN and (file.shared or not since.unlogged):
            assert action is Action.LEAVE


def test_nothing_is_put_over_what_another_wrote_later():
    for file, _, since, action in cases():
        is_others = since.is_newer and not (since.unlogged or since.is_empty or since.accepts)
        if is_others and (file.in_shared_scratch or not file.local):
            assert action not in ALTERING


def test_a_file_in_use_that_contradicts_the_job_is_never_passed_over():
    for file, found, since, action in cases():
        contradicts = found is Found.MISSING or (found is Found.CHANGED and not file.appending)
        if file.in_use and contradicts and not since.accepts:
            assert action is not Action.LEAVE

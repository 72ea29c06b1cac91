"""What a restore may do to a file, over every case."""

import itertools
import stat

from reprise_agent.files.verdict import Action, Found, Since, decide
from reprise_proto.v1.process_pb2 import SavedFile

ROLES = (SavedFile.ROLE_OWN, SavedFile.ROLE_READ, SavedFile.ROLE_NEARBY)
ALTERING = (Action.CUT, Action.REWRITE)


def cases():
    for role, found, *facts in itertools.product(ROLES, Found, *[(False, True)] * 7):
        held, local, appending, shared, *since = facts
        file = SavedFile(role=role, mode=stat.S_IFREG, local=local, shared=shared and appending)
        file.stream = "copy" if held or local else ""
        file.relative_path = b"name"
        file.at_end = file.appending = appending and role == SavedFile.ROLE_OWN
        yield file, found, Since(*since), decide(file, found, Since(*since))


def test_a_file_that_the_job_only_reads_is_never_altered():
    read = [c for c in cases() if c[0].role == SavedFile.ROLE_READ and not c[2].is_jobs]
    assert not [c for c in read if c[3] in ALTERING]


def test_contents_come_only_from_a_copy():
    needs_copy = (Action.CREATE, Action.REWRITE, Action.COPY_PRIVATELY)
    assert not [c for c in cases() if c[3] in needs_copy and not c[0].stream]


def test_what_others_appended_is_never_cut():
    for file, _, since, action in cases():
        if file.appending or file.role != SavedFile.ROLE_OWN:
            others = since.others_wrote or not since.job_ran_on or (file.appending and file.shared)
            assert not (others and action is Action.CUT)


def test_a_file_in_use_that_contradicts_the_job_is_never_passed_over():
    for file, found, _, action in cases():
        if file.role != SavedFile.ROLE_NEARBY and found in (Found.CHANGED, Found.MISSING):
            assert action is not Action.LEAVE

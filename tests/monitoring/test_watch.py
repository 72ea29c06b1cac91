"""`reprise ls --watch`."""

import contextlib
import json
import os
import pty
import select
import signal

import pytest

from tests.desk import PATIENCE, REPRISE, stages

pytestmark = pytest.mark.xdist_group("monitoring")


@pytest.fixture
def watch(desk):
    def watch(*flags, **options):
        argv = [REPRISE, "ls", "--watch", "--store", "store", *flags]
        desk.started.append(desk.host.popen(argv, user=desk.user, cwd=desk.folder, **options))
        return desk.started[-1]

    return watch


def test_json_is_a_line_for_each_change_across_a_restart(host, desk, watch):
    watcher = watch("--json", stdout=-1, stderr=-1)
    states = ([job["state"] for job in json.loads(line)["jobs"]] for line in watcher.stdout)
    assert next(states) == []
    host.agent.restart()
    desk.start(stages(1), "--store", "store")
    assert next(states) == ["running"]
    desk.write("go")
    assert next(states) == ["finished"]
    watcher.send_signal(signal.SIGINT)
    assert "Traceback" not in watcher.communicate()[1]
    assert watcher.returncode == 130


def test_a_terminal_is_redrawn_and_left_as_it_was(desk, watch):
    ours, theirs = pty.openpty()
    watcher = watch(stdout=theirs, env={"TERM": "xterm", "COLUMNS": "200"})
    os.close(theirs)
    shown = b""

    def read_until(text):
        nonlocal shown
        while text not in shown:
            assert select.select([ours], [], [], PATIENCE)[0], shown
            shown += os.read(ours, 4096)

    with contextlib.closing(open(ours)):
        read_until(b"No jobs in")
        desk.name = "[red]x"
        desk.finish(stages(1), "--store", "store")
        read_until(b"[red]x  finished (0)")
        assert b"\x1b[2K" in shown
        watcher.terminate()
        read_until(b"\x1b[?25h")
        watcher.wait(PATIENCE)


def test_a_pipe_gets_plain_tables_and_a_bad_store_ends_it(desk, watch):
    lines = watch(stdout=-1).stdout
    assert lines.readline().endswith("+00:00\n")
    assert lines.readline().startswith("No jobs in")
    assert "s3://nowhere" in desk.refused("ls", "--watch", "--store", "s3://nowhere")

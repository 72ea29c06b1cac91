"""Long work shows itself on a terminal."""

import contextlib
import os
import threading

import pytest

from tests.desk import PATIENCE, PYTHON, REPRISE

HOLDER = """import os, time
memory = os.urandom(40_000_000)
print("full", flush=True)
while not os.path.exists("go"): time.sleep(0.05)
"""


pytestmark = pytest.mark.slurm


def at_a_terminal(desk, *words):
    screen, terminal = os.openpty()
    shown = bytearray()

    def watch():
        with contextlib.suppress(OSError):  # How a terminal says that its other side is closed.
            while data := os.read(screen, 4096):
                shown.extend(data)

    options = {"user": desk.user, "cwd": desk.folder, "env": {"TERM": "xterm"}, "stderr": terminal}
    process = desk.host.popen([REPRISE, *words], **options)
    os.close(terminal)
    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    assert process.wait(PATIENCE) == 0, shown
    watcher.join(PATIENCE)
    os.close(screen)
    return shown.decode(errors="replace")


@pytest.mark.slow
def test_a_slow_checkpoint_and_restore_draw_a_bar(desk):
    command, slowly = [PYTHON, "-c", HOLDER], "--max-bandwidth=4MB/s"
    running = desk.start(command, slowly).wait_for("full")
    saving = at_a_terminal(desk, "checkpoint", desk.name, "--stop")
    running.expect(85)
    desk.write("go")
    restoring = at_a_terminal(desk, "run", "--name", desk.name, slowly, "--", *command)
    assert f'saving "{desk.name}"' in saving
    assert f'restoring "{desk.name}"' in restoring
    assert "━" in saving
    assert "━" in restoring
    assert "━" not in running.said

"""Streams, signals, the environment and the exit status are as without Reprise."""

import os
import pty
import signal
import subprocess

import pytest

from testbed import wait_until
from tests.desk import PATIENCE, PYTHON, REPRISE, stages


@pytest.mark.parametrize(
    ("script", "status"), [("exit 0", 0), ("exit 2", 2), ("exit 85", 85), ("kill -SEGV $$", 139)]
)
def test_the_status_is_the_jobs(desk, script, status):
    result = desk.reprise("run", "sh", "-c", f"echo out; echo err >&2; {script}", check=False)
    assert (result.returncode, result.stdout, result.stderr) == (status, "out\n", "err\n")


def test_a_restored_jobs_status_comes_through(desk):
    job = desk.script("pause(0); sys.exit(3)")
    desk.reach(desk.start(job), 0).evict()
    desk.write("go")
    desk.start(job).expect(3)
    assert desk.show()["exit_status"] == 3


@pytest.mark.parametrize(
    ("program", "status", "why"),
    [
        ("nowhere", 127, "not found"),
        ("DATA=/x", 127, "env"),
        ("python3 a.py", 127, "quotes"),
        ("./stages.py", 126, "chmod"),
        ("/tmp", 126, "directory"),
    ],
)
def test_a_command_that_cannot_start(desk, program, status, why):
    result = desk.reprise("run", "--name", desk.name, "--", program, check=False)
    assert result.returncode == status
    assert why in result.stderr
    assert "no job" in desk.refused("show", desk.name)


def test_arguments_and_variables_arrive_untouched_and_do_not_steer_the_shim(desk):
    desk.shell("mkdir bad; for m in os grpc typer encodings; do echo '1/0' >bad/$m.py; done")
    desk.write("no-shebang", 'printf "%s\\n" "$@"; env -u _ -u SHLVL | sort', 0o755)
    env = {"PYTHONPATH": "bad", "PYTHONHOME": "/nowhere", "LD_LIBRARY_PATH": "/x", "LANG": "C"}
    arguments = "--name '$(x)' '' \"$(printf '\\377')\""
    plain = desk.shell(f"./no-shebang {arguments}; :", env=env).stdout
    assert desk.shell(f"reprise run ./no-shebang {arguments}; :", env=env).stdout == plain


def test_streams_keep_their_bytes_their_order_and_their_ends(desk):
    script = """
        head -c 3000000 /dev/urandom >in
        cat in | reprise run cat | cmp - in && echo piped
        reprise run cat <in >copy && cmp in copy && echo filed
        reprise run sh -c 'for i in 1 2 3; do echo o$i; echo e$i >&2; done' 2>&1 | xargs
        reprise run yes | head -1; echo ${PIPESTATUS[0]}
        printf 'a\\nb\\n' | while read line; do reprise run echo $line; done
        reprise run sh -c '(sleep 2; echo late) & echo early' | xargs
        reprise run cat <&-; echo $?
    """
    said = desk.shell(script).stdout
    assert said == "piped\nfiled\no1 e1 o2 e2 o3 e3\ny\n141\na\nb\nearly late\n0\n"


@pytest.mark.parametrize("ended", [True, False])
def test_piped_input_that_was_not_read_yet_is_not_lost(desk, ended):
    job = desk.script("print(os.read(0, 2)); pause(0); pause(1); print(sys.stdin.read())")
    first = desk.start(job, stdin=subprocess.PIPE)
    first.process.stdin.write("abcd")
    first.process.stdin.close() if ended else first.process.stdin.flush()
    desk.reach(first, 0).evict()
    desk.reach(desk.start(job, stdin=subprocess.PIPE), 1).evict()
    desk.write("go")
    last = desk.start(job, stdin=subprocess.PIPE)
    last.process.communicate("ef")
    assert desk.read("out") == f"b'ab'\ncd{'' if ended else 'ef'}\n"


def test_input_from_a_file_goes_on_from_its_place(desk):
    job = desk.script("print(os.read(0, 2)); pause(0); print(sys.stdin.read())")
    desk.write("in", "abcd")
    run = f"reprise run {' '.join(job)} <in"
    assert desk.shell(run, env={"REPRISE_TIME_LIMIT": "5s"}, check=False).stdout == "b'ab'\n"
    desk.write("go")
    assert desk.shell(run, env={"REPRISE_TIME_LIMIT": "1h"}).stdout == "cd\n"


def test_an_output_file_that_is_opened_anew_ends_up_whole(desk):
    run = f"(echo before; reprise run {' '.join(stages(1))}; echo $?) >out"
    desk.shell(run, env={"REPRISE_TIME_LIMIT": "5s"})
    desk.write("go")
    desk.shell(run, env={"REPRISE_TIME_LIMIT": "1h"})
    first, last = desk.uninterrupted(stages(1)).splitlines()
    assert desk.read("out").splitlines() == ["before", first, last, "0"]


@pytest.mark.parametrize("restored", [False, True])
def test_signals_reach_the_job(desk, restored):
    job = desk.script("""
        import signal
        for name in ("SIGUSR1", "SIGHUP"):
            signal.signal(getattr(signal, name), lambda n, _: os.write(1, b"got %d\\n" % n))
        pause(0)
    """)
    running = desk.reach(desk.start(job), 0)
    if restored:
        running.evict()
        running = desk.start(job).wait_to_say("continuing")
    for number in (signal.SIGUSR1, signal.SIGHUP):
        running.process.send_signal(number)
        running.wait_for(f"got {number:d}\n")
    running.process.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in running.expect(130).said
    assert desk.show()["state"] == "interrupted"


def test_nohup_is_inherited_and_nothing_else_is_ignored(desk):
    masks = "grep -E 'Sig(Blk|Ign)' /proc/self/status"
    said = desk.shell(f"env --default-signal nohup reprise run {masks}")
    assert said.stdout == f"SigBlk:\t{0:016x}\nSigIgn:\t{1:016x}\n"


class Terminal:
    """`reprise run` in the foreground of a terminal."""

    def __init__(self, desk, job):
        self.fd, theirs = pty.openpty()
        os.set_blocking(self.fd, False)
        os.fchown(theirs, desk.folder.stat().st_uid, -1)
        argv = ["setsid", "--ctty", REPRISE, "run", "--name", desk.name, "--", *job]
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
        self.process = desk.host.popen(
            argv, user=desk.user, cwd=desk.folder, start_new_session=False, **streams
        )
        desk.started.append(self.process)
        self._theirs, self._shown = theirs, b""

    def wait_for(self, text):
        def shown():
            try:
                self._shown += os.read(self.fd, 4096)
            except BlockingIOError:
                assert self.process.poll() is None, self._shown
            return text.encode() in self._shown

        wait_until(shown, PATIENCE, f"{text!r} on the terminal")


ECHO = """
    for line in iter(sys.stdin.readline, ""):
        print(line.strip().upper(), os.isatty(0), os.isatty(1), flush=True)
"""


def test_a_job_moves_from_terminal_to_terminal_and_ctrl_c_ends_it(desk):
    job = desk.script(ECHO)
    for word in ("one", "two", "three"):
        terminal = Terminal(desk, job)
        os.write(terminal.fd, f"{word}\n".encode())
        terminal.wait_for(f"{word.upper()} True True")
        if word != "three":
            desk.checkpoint("--stop")
            assert terminal.process.wait(PATIENCE) == 85
    os.write(terminal.fd, b"\x03")
    assert terminal.process.wait(PATIENCE) == 130
    assert desk.read("starts") == "x"


def test_a_job_that_began_at_a_terminal_continues_without_one(desk):
    job = desk.script(ECHO)
    terminal = Terminal(desk, job)
    os.write(terminal.fd, b"one\n")
    terminal.wait_for("ONE")
    desk.checkpoint("--stop")
    result = desk.reprise("run", "--name", desk.name, *job, input="two\n")
    assert result.stdout == "TWO True True\n"


def test_ctrl_z_stops_the_job_and_it_goes_on_after_fg(desk):
    job = [PYTHON, "-c", "import os, time; print(os.getpid(), flush=True); time.sleep(600)"]
    running = desk.start(job).wait_for("\n")
    status = desk.host.path(f"/proc/{int(desk.read('out'))}/status")
    desk.show()
    running.process.send_signal(signal.SIGTSTP)
    wait_until(lambda: "T (stopped)" in status.read_text(), PATIENCE, "the job to stop")
    os.waitid(os.P_PID, running.process.pid, os.WSTOPPED)
    running.process.send_signal(signal.SIGCONT)
    wait_until(lambda: "S (sleeping)" in status.read_text(), PATIENCE, "the job to go on")

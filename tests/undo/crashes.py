"""Crashing a job, and judging what is left."""

import contextlib
import os
import shutil
import signal
import stat
import subprocess
import time
from pathlib import Path

import psutil

from reprise_agent.files.last_run import BETWEEN_NODES
from testbed import wait_until
from tests.desk import PATIENCE, Desk

PROGRAMS = Path(__file__).with_name("programs")


def give(desk, name):
    """One of the programs. A C program is built statically."""
    source = PROGRAMS / name
    if source.suffix == ".c":
        subprocess.run(["gcc", "-static", "-o", desk.folder / source.stem, source], check=True)
    else:
        shutil.copy(source, desk.folder)


def tree(top, without=()):
    """All that a program can learn of the files there, but for their times."""
    found, inodes = {}, {}
    for path in sorted(Path(top).rglob("*")):
        status, name = path.lstat(), str(path.relative_to(top))
        if not name.startswith(without):
            first = inodes.setdefault(status.st_ino, name)
            is_file, is_link = stat.S_ISREG(status.st_mode), path.is_symlink()
            content = path.read_bytes() if is_file else os.readlink(path) if is_link else None
            found[name] = (oct(status.st_mode), first, content)
    return found


def lose_node(desk, running):
    """Unlike `Desk.crash`, this gives the job's recorder no time to write what it has deferred."""
    shim = next(
        p
        for p in _family(running.process.pid)
        if "run" in p.cmdline()[:4] and p.name() == "_reprise"
    )
    psutil.process_iter.cache_clear()  # Ids are used again.
    init = next(p for p in psutil.process_iter() if _is_init_of(p, shim))
    processes = [init.parent(), *_family(init.pid)]
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in [*processes, *_family(init.pid)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)
    running.wait()
    wait_until(lambda: desk.show()["state"] == "interrupted", PATIENCE, "the release")
    time.sleep(BETWEEN_NODES)  # Not a wait: no real loss is noticed within the clocks' tolerance.


def _family(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return [process := psutil.Process(pid), *process.children(recursive=True)]
    return []


def _is_init_of(process, shim):
    """It reports on a pipe whose other end the shim has."""
    with contextlib.suppress(psutil.Error, OSError):
        if process.name() == "reprise-init":
            pipe = os.readlink(f"/proc/{process.pid}/fd/4")
            return pipe in map(os.readlink, Path(f"/proc/{shim.pid}/fd").iterdir())
    return False


def crashed(desk, job, *flags, between=lambda: None, crash=Desk.crash):
    """A checkpoint at the job's first pause, and a crash at its second."""
    running = desk.reach(desk.start(job, *flags), 0)
    desk.checkpoint()
    desk.reach(running, 1)
    between()
    crash(desk, running)
    return running


def shell(desk, text):
    """The command for a shell job, which can `pause N` as a Python one can."""
    prelude = """
        set -e; home=$PWD; printf x >>starts
        pause() {
            touch "$home/paused-$1"
            until [ -e "$home/go-$1" ] || [ -e "$home/go" ]; do sleep 0.02; done
        }
    """
    desk.write("job.sh", prelude + text)
    return ["bash", "job.sh"]


_NOT_RESULTS = ("go", "paused-", "err-", "out", "job", "hoarder", "stages", "__pycache__")


def assert_as_uninterrupted(desk, job, *flags, prepare=lambda _: None, falls_back=False):
    """Continues the job. Its output and its whole folder must be those of a plain run."""
    said = desk.finish(job, *flags, falls_back=falls_back).said
    plain = Desk.new(desk.host, desk.user)
    for script in desk.folder.glob("job*"):
        shutil.copy(script, plain.folder)
    prepare(plain)
    plain.write("go")
    assert desk.read("out") == plain.run(job).stdout
    assert tree(desk.folder, _NOT_RESULTS) == tree(plain.folder, _NOT_RESULTS)
    assert desk.read("starts") == "x"
    return said


def undone(desk):
    """What `reprise undone` lists: the newest kept contents, by path from the job's folder."""
    files = desk.json("undone", desk.name)["files"]
    kept = {os.path.relpath(f["path"], desk.folder): desk.host.path(f["kept"]) for f in files}
    return {name: path.read_bytes() if path.is_file() else None for name, path in kept.items()}

"""A random program of file operations: `operations.py SEED PHASES [SECONDS_BETWEEN]`.

It works in the folder `case-SEED`. What it does next depends on what it finds there, and so does
the digest that it ends with. It waits before each phase for the file `go-PHASE`. If there is a
file `unmapped`, it takes into the next phase no mapping, and no file that it has removed:
only a real checkpoint sees to those.
"""

import contextlib
import ctypes
import hashlib
import mmap
import os
import random
import shutil
import stat
import sys
import time
from functools import partial

seed, phases, pause = int(sys.argv[1]), int(sys.argv[2]), float([*sys.argv, 0][3])
home, chance, digest, held, maps = os.getcwd(), random.Random(seed), hashlib.sha256(), [], []
with open(f"starts-{seed}", "a") as starts:
    starts.write("x")
os.mkdir(f"case-{seed}")
os.chdir(f"case-{seed}")


def everything(kind):
    names = (os.path.join(top, n) for top, folders, files in os.walk(".") for n in folders + files)
    return sorted(n for n in names if "/.nfs" not in n and kind(os.lstat(n).st_mode))


def some(kind=lambda _: True):
    return chance.choice(everything(kind) or ["./none"])


def file():
    return some(stat.S_ISREG)


def any_name():
    return os.path.join(chance.choice([".", *everything(stat.S_ISDIR)]), chance.choice("abcde é\n"))


def data():
    size = chance.choice([0, 1, 9, 9, 9, 300, 5000, 70_000, 300_000])
    return b"line\n" if size == 9 else chance.randbytes(size)


def is_named(fd, path):
    return os.path.samestat(os.fstat(fd), os.lstat(path))


def is_held(path):
    """A file that is open and has lost some of its names cannot be checkpointed."""
    return any(is_named(fd, path) for fd in held)


def write(mode, path):
    if not (mode == "wb" and os.path.exists(path) and maps and is_held(os.path.realpath(path))):
        with open(path, mode) as opened:
            if mode == "r+b":
                opened.seek(chance.randrange(2 * os.path.getsize(path) + 1))
            opened.write(data())


def truncate(path):
    if not is_held(path):
        os.truncate(path, chance.randrange(2 * os.path.getsize(path) + 1))


def replace_atomically():
    write("wb", "draft")
    os.replace("draft", any_name())


def link(path):
    if not is_held(path):
        os.link(path, any_name())


def hold(path):
    names = [name for name in everything(stat.S_ISREG) if os.path.samefile(name, path)]
    if len(names) == 1 and len(held) < 4:
        held.append(os.open(path, os.O_RDWR | chance.choice([0, os.O_APPEND])))


def use_held():
    for fd in chance.sample(held, min(1, len(held))):
        os.write(fd, data())
        digest.update(os.pread(fd, 1 << 22, 0))


def let_go():
    while maps:
        maps.pop().close()
    while held:
        os.close(held.pop())


def map_held():
    for fd in held[:1]:
        if os.fstat(fd).st_size and not maps:
            maps.append(mmap.mmap(fd, 0))
    for mapped in maps:
        mapped[chance.randrange(len(mapped))] = chance.randrange(256)


def exchange():
    ctypes.CDLL(None).renameat2(-100, os.fsencode(some()), -100, os.fsencode(some()), 2)


def copy(source, target):
    if not (os.path.exists(target) and is_held(os.path.realpath(target))):
        shutil.copyfile(source, target)


def read():
    with open(file(), "rb") as opened:
        digest.update(opened.read())


OPERATIONS = [
    *[lambda: write("wb", any_name()), lambda: write("ab", any_name())] * 3,
    lambda: write("xb", any_name()),
    lambda: write("wb", file()),
    lambda: write("ab", file()),
    lambda: write("r+b", file()),
    lambda: truncate(file()),
    lambda: os.mkdir(any_name()),
    lambda: os.rmdir(some(stat.S_ISDIR)),
    lambda: shutil.rmtree(some(stat.S_ISDIR)) if chance.random() < 0.3 else None,
    lambda: os.unlink(some()),
    lambda: os.rename(some(), any_name()),
    lambda: os.rename(some(stat.S_ISDIR), any_name()),
    lambda: os.symlink(chance.choice("abc"), any_name()),
    lambda: os.chmod(file(), chance.choice([0o600, 0o644, 0o755])),
    lambda: os.chmod(some(stat.S_ISDIR), chance.choice([0o700, 0o755])),
    lambda: link(file()),
    lambda: copy(file(), any_name()),
    lambda: hold(file()),
    lambda: let_go() if chance.random() < 0.3 else None,
    *(replace_atomically, use_held, use_held, map_held, exchange, read, read),
]

for phase in range(phases):
    while not (os.path.exists(f"{home}/go-{phase}") or os.path.exists(f"{home}/go")):
        time.sleep(0.02)
    for _ in range(chance.randrange(10, 40)):
        try:
            chance.choice(OPERATIONS)()
        except OSError as error:
            digest.update(b"%d" % (error.errno or 0))
        if not os.path.exists(f"{home}/go"):
            time.sleep(pause)
    if os.path.exists(f"{home}/unmapped"):
        while maps:
            maps.pop().close()
        if not all(any(map(partial(is_named, fd), everything(stat.S_ISREG))) for fd in held):
            let_go()
    with contextlib.suppress(FileExistsError):
        os.mknod(f"{home}/done-{seed}-{phase}")
with open("digest", "w") as result:
    result.write(digest.hexdigest())

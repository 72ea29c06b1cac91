"""Starts a part's init for its shim, which has no right to enter the job's namespaces.

It runs there as the user, with no other right: launcher.py PROGRAM ORDER FD0 ... FD4. ORDER is a
descriptor from which it reads what the job would have inherited. Init prints its pid.
"""

import fcntl
import json
import os
import resource
import sys


def main(program: str, order: int, descriptors: list[int]) -> None:
    told = json.loads(os.pread(order, os.fstat(order).st_size, 0))
    arguments = [word.encode("latin-1") for word in told["arguments"]]
    variables = {k.encode("latin-1"): v.encode("latin-1") for k, v in told["variables"].items()}
    os.chdir(told["folder"].encode("latin-1"))
    os.umask(told["umask"])
    os.nice(max(0, told["niceness"] - os.nice(0)))
    descriptors[0] = _opened_here(descriptors[0])
    descriptors.append(sys.stdout.fileno())
    lifted = [fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, len(descriptors)) for fd in descriptors]
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(told["open_files"], hard), hard))
    moves = [(os.POSIX_SPAWN_DUP2, fd, number) for number, fd in enumerate(lifted)]
    os.posix_spawn(program, [arguments[0], b"-p", *arguments[1:]], variables, file_actions=moves)


def _opened_here(fd: int) -> int:
    """CRIU cannot place a file that was opened in another mount namespace."""
    path = os.readlink(f"/proc/self/fd/{fd}")
    if os.isatty(fd) or not path.startswith("/"):
        return fd
    again = os.open(path, os.O_RDONLY)
    os.lseek(again, os.lseek(fd, 0, os.SEEK_CUR), os.SEEK_SET)
    return again


if __name__ == "__main__":
    try:
        main(sys.argv[1], int(sys.argv[2]), list(map(int, sys.argv[3:])))
    except OSError as error:
        sys.exit(f"{error.strerror}: {os.fsdecode(error.filename or '')}")

"""The inside of a trial: a script that is process 1 of throw-away namespaces.

Its arguments start CRIU. It names each step on stdout as it begins, and explains a failure on
stderr. It imports only the standard library, as it runs without site-packages.
"""

import fcntl
import os
import socket
import struct
import subprocess
import sys

_SIOCSIFFLAGS = 0x8914
_IFF_UP = 1


def main(criu: list[str]) -> None:
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    # CRIU caches what it learns of the kernel in /run. The trial must not trust or spoil that.
    if not any(path.startswith("/run/") for path in (*criu, os.getcwd(), sys.executable)):
        subprocess.run(["mount", "-n", "-t", "tmpfs", "trial", "/run"], check=True)
    os.mkdir("plugins")
    secret = os.urandom(16)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = listener.getsockname()
        pid = os.fork()
        if pid == 0:
            _serve(listener, secret)
    _ask(address)  # Once it answers, it has settled.

    _run(criu, "dump", "--tree", str(pid))
    os.waitpid(pid, 0)
    _run(criu, "restore", "--restore-detached")
    if _ask(address) != secret:
        sys.exit("the restored process lost its memory")


def _serve(listener: socket.socket, secret: bytes) -> None:
    os.setsid()
    null = os.open(os.devnull, os.O_RDWR)
    for stream in range(3):
        os.dup2(null, stream)
    while True:
        with listener.accept()[0] as caller:
            caller.sendall(secret)


def _ask(address: tuple[str, int]) -> bytes:
    """Reads to the end, so that the server no longer holds the connection."""
    with socket.socket() as connection:
        connection.settimeout(20)
        connection.connect(address)
        return connection.makefile("rb").read()


def _run(criu: list[str], step: str, *options: str) -> None:
    print(step, flush=True)
    # Jobs get --unprivileged too, whoever starts the agent.
    shared = ["--unprivileged", "--no-default-config", "--manage-cgroups=ignore", "--images-dir=."]
    # A file, not a pipe: a restored process that outlives CRIU could keep a pipe open.
    with open(f"{step}.log", "w+", errors="replace") as log:
        status = subprocess.call(
            [*criu, step, *shared, f"--libdir={os.path.abspath('plugins')}", *options],
            stdout=log,
            stderr=log,
        )
        if status:
            log.seek(0)
            lines = log.read().splitlines()
            # Successful runs log errors too; the cause is among the last.
            errors = [line for line in lines if "Error" in line] or lines
            sys.exit("\n".join(errors[-4:]) or f"it exited with {status}")


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(str(error))

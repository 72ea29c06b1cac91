"""Remote exec: running a command on another node of a job that is checkpointed whole.

Each node but the script's has a server, which is that part's whole command. It listens in the
job's own network, serves only who knows the job's token, and ends with the script. Both ends are
checkpointed, connections and all, so neither maps a library but Python's own.

The module's name stays, since the file `courier`, which a shim from before an upgrade may have
written, starts it by that name. So do the port and the framing: restored servers meet new clients.
"""

import contextlib
import hmac
import json
import os
import queue
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from typing import NoReturn

from reprise_proto.errors import EXIT_REFUSED, RepriseError, shell_status
from reprise_shim import job_env
from reprise_shim.relay import write_all
from reprise_shim.slurm.channel import Channel
from reprise_shim.slurm.layout import job_nodes
from reprise_shim.slurm.programs import become

TOKEN = "_REPRISE_TOKEN"
FORWARDED = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)

_PORT = 1033
_INPUT, _OUTPUT, _ERROR, _COMMAND, _TAKEN, _SIGNAL, _STATUS = range(7)
_CHUNK = 1 << 16
_ARRIVAL_SECONDS = 300
_TICK_SECONDS = 0.2


def _connect(node: str, variables: Mapping[str, str]) -> Channel:
    deadline = time.monotonic() + _ARRIVAL_SECONDS
    while True:
        try:
            connection = socket.create_connection((node, _PORT))
            connection.sendall(variables[TOKEN].encode())
            return Channel(connection)
        except OSError as error:
            if time.monotonic() > deadline:
                raise RepriseError(f"cannot reach the job's node {node}: {error}.") from None
        time.sleep(_TICK_SECONDS)


def run_on(node: str, argv: Sequence[str], variables: Mapping[str, str], reads: bool) -> int:
    """Stands in for the command with this process's streams and signals. Returns its status."""
    channel, taken = _connect(node, variables), threading.Semaphore(0)
    channel.send(_COMMAND, json.dumps([argv, dict(variables), os.getcwd()]).encode())

    def feed() -> None:
        """A chunk at a time, so that input that nobody reads cannot hold a signal up."""
        with contextlib.suppress(OSError):
            while reads and (data := os.read(0, _CHUNK)):
                channel.send(_INPUT, data)
                taken.acquire()
        channel.send(_INPUT)

    def forward() -> None:
        while True:
            channel.send(_SIGNAL, bytes([signal.sigwait(FORWARDED)]))

    signal.pthread_sigmask(signal.SIG_BLOCK, FORWARDED)
    for work in (feed, forward):
        threading.Thread(target=work, daemon=True).start()
    while message := channel.receive():
        kind, data = message
        if kind == _STATUS:
            return data[0]
        if kind == _TAKEN:
            taken.release()
        else:
            try:
                write_all(kind, data)
            except BrokenPipeError:
                return 128 + signal.SIGPIPE
    raise RepriseError(f"the job's node {node} is gone.")


def _serve(token: bytes) -> NoReturn:
    for number in (signal.SIGUSR1, signal.SIGUSR2):  # Slurm sends its warning to every step.
        signal.signal(number, lambda *_: None)
    listener = socket.create_server(("", _PORT), backlog=socket.SOMAXCONN)
    while True:
        channel = Channel(listener.accept()[0])
        threading.Thread(target=_run_request, args=[channel, token], daemon=True).start()


def _run_request(channel: Channel, token: bytes) -> None:
    with channel.connection:
        if not hmac.compare_digest(channel.exactly(len(token)) or b"", token):
            return
        if not (message := channel.receive()):
            return
        if message[0] != _COMMAND:  # The script's own channel.
            channel.receive()
            os._exit(0)
        argv, variables, folder = json.loads(message[1])
        pipe = subprocess.PIPE
        try:
            process = subprocess.Popen(
                argv,
                env=variables,
                cwd=folder if os.path.isdir(folder) else "/tmp",
                bufsize=0,
                stdin=pipe,
                stdout=pipe,
                stderr=pipe,
                start_new_session=True,
            )
        except OSError as error:
            channel.send(_ERROR, f"srun (reprise): {error}\n".encode(errors="replace"))
            channel.send(_STATUS, b"\1")
            return
        passing = threading.Thread(target=_pass_input, args=[channel, process], daemon=True)
        passing.start()
        _pass_output(channel, process)
        channel.send(_STATUS, bytes([shell_status(process.wait())]))
        passing.join()


def _pass_input(channel: Channel, process: "subprocess.Popen[bytes]") -> None:
    """Until the caller is gone. What is left of the command goes with it."""
    inputs: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def feed() -> None:
        assert process.stdin
        with contextlib.suppress(BrokenPipeError), process.stdin:
            while data := inputs.get():
                write_all(process.stdin.fileno(), data)
                channel.send(_TAKEN)

    threading.Thread(target=feed, daemon=True).start()
    while message := channel.receive():
        if message[0] == _SIGNAL:
            process.send_signal(message[1][0])
        else:
            inputs.put(message[1])
    inputs.put(b"")
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def _pass_output(channel: Channel, process: "subprocess.Popen[bytes]") -> None:
    """Not to the end of the pipes, which something that the command has left may keep open."""
    assert process.stdout
    assert process.stderr
    with process.stdout, process.stderr:
        kinds = {process.stdout.fileno(): _OUTPUT, process.stderr.fileno(): _ERROR}
        events = select.poll()
        for fd in kinds:
            events.register(fd, select.POLLIN)
        while kinds:
            ended = process.poll() is not None
            ready = events.poll(0 if ended else 1000 * _TICK_SECONDS)
            if ended and not ready:
                return
            for fd, _ in ready:
                if data := os.read(fd, _CHUNK):
                    channel.send(kinds[fd], data)
                else:
                    events.unregister(fd)
                    del kinds[fd]


def _lead(command: Sequence[str], variables: Mapping[str, str]) -> NoReturn:
    """Becomes the script, once every server has a channel that lasts as long as the script does."""
    others = (node.name for node in job_nodes(variables))
    channels = [
        _connect(name, variables) for name in others if name != variables["SLURMD_NODENAME"]
    ]
    for channel in channels:
        channel.send(_TAKEN)
    script = os.getpid()
    if not (between := os.fork()):
        os.setsid()
        if not os.fork():  # No child of the script, which might wait for it.
            for fd in (0, 1, 2):
                os.dup2(os.open(os.devnull, os.O_RDWR), fd)
            with contextlib.suppress(ProcessLookupError):
                while True:
                    os.kill(script, 0)
                    time.sleep(_TICK_SECONDS)
        os._exit(0)
    os.waitpid(between, 0)
    become(command)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    given = job_env.job_variables()
    try:
        _lead(sys.argv[1:], given) if sys.argv[1:] else _serve(given[TOKEN].encode())
    except RepriseError as problem:
        print(f"reprise: {problem}", file=sys.stderr)
        sys.exit(EXIT_REFUSED)

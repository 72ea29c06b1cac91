"""One rank of a ring, which keeps its connections full until the file `go` exists.

Usage: ring.py RANK COUNT [MEGABYTES]. It checks every byte, and then connects again, by name.
"""

import itertools
import os
import socket
import sys
import threading
import time
from pathlib import Path

rank, count, *megabytes = map(int, sys.argv[1:])
ballast = [os.urandom(size << 20) for size in megabytes]
name, after = socket.gethostname(), (rank + 1) % count
with open(f"starts-{rank}", "a") as starts:
    starts.write("x")
server = socket.create_server((name, 7000))
Path(f"draft-{rank}").write_text(name)
os.rename(f"draft-{rank}", f"name-{rank}")
while not os.path.exists(f"name-{after}"):
    time.sleep(0.01)


def connect():
    return socket.create_connection((Path(f"name-{after}").read_text(), 7000))


def block(number):
    return number.to_bytes(8) * 2048


def send(connection):
    with connection:
        for number in itertools.count():
            if os.path.exists("go"):
                break
            connection.sendall(block(number))


threading.Thread(target=send, args=[connect()]).start()
with server.accept()[0].makefile("rb") as stream, open(f"log-{rank}", "w", buffering=1) as log:
    for number in itertools.count():
        if not (data := stream.read(len(block(0)))):
            break
        assert data == block(number), f"block {number} is wrong"
        print(number, file=log)
        time.sleep(0 if os.path.exists("go") else 0.02)
with connect() as late:
    late.sendall(b"%d" % rank)
print(f"rank {rank} heard {server.accept()[0].recv(9).decode()}", socket.gethostname() == name)

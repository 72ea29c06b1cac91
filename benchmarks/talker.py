"""Measures a TCP connection. Usage: talker.py serve HOST | talker.py ask HOST RUNS."""

import json
import socket
import sys
import time

PORT, TRIPS, BLOCK, BLOCKS = 7200, 5000, 1 << 20, 1000


def serve(host):
    server, buffer = socket.create_server((host, PORT)), bytearray(BLOCK)
    while True:
        with server.accept()[0] as connection:
            for _ in range(TRIPS):
                connection.send(connection.recv(1))
            while connection.recv_into(buffer):
                pass


def connected(host):
    while True:
        try:
            return socket.create_connection((host, PORT))
        except ConnectionRefusedError:
            time.sleep(0.1)


def ask(host):
    """Microseconds for a round trip, and Gbit/s."""
    with connected(host) as connection:
        began = time.monotonic()
        for _ in range(TRIPS):
            connection.send(b"x")
            connection.recv(1)
        between, block = time.monotonic(), bytes(BLOCK)
        for _ in range(BLOCKS):
            connection.sendall(block)
        connection.shutdown(socket.SHUT_WR)
        connection.recv(1)
        return 1e6 * (between - began) / TRIPS, 8e-9 * BLOCK * BLOCKS / (time.monotonic() - between)


if sys.argv[1] == "serve":
    serve(sys.argv[2])
print(json.dumps([ask(sys.argv[2]) for _ in range(int(sys.argv[3]))]))

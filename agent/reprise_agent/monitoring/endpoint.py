"""Answering GET on a port.

A port that cannot be had is tried again, and never ends the agent: any user can take one while the
agent restarts.
"""

import socket
import threading
import time
from collections.abc import Callable, Mapping
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socketserver import TCPServer
from typing import Any

import structlog

Page = Callable[[], bytes | None]
"""None: unavailable."""

MOST_CONNECTIONS = 128
_RETRY_SECONDS = 2.0


def serve(address: str, port: int, pages: Mapping[str, Page]) -> None:
    """For good."""
    if address == "::" and not socket.has_dualstack_ipv6():
        address = "0.0.0.0"
    told = None
    while True:
        try:
            server = _Server(address, port, pages)
        except OSError as error:
            if error.errno != told:
                structlog.get_logger().warning(
                    "no metrics",
                    why=f"cannot listen on port {port} of {address}: {error.strerror}.",
                    cure="Choose another with http-port or http-address.",
                )
            told = error.errno
            time.sleep(_RETRY_SECONDS)
        else:
            server.serve_forever(poll_interval=3600)


class _Server(ThreadingHTTPServer):
    request_queue_size = MOST_CONNECTIONS

    def __init__(self, address: str, port: int, pages: Mapping[str, Page]) -> None:
        self.pages = pages
        self.address_family = socket.AF_INET6 if ":" in address else socket.AF_INET
        self._places = threading.Semaphore(MOST_CONNECTIONS)
        super().__init__((address, port), _Handler)

    def server_bind(self) -> None:
        TCPServer.server_bind(self)  # HTTPServer's own would wait for a name server.

    def get_request(self) -> tuple[socket.socket, Any]:
        """The others wait in the kernel, where they cost the agent no thread or descriptor."""
        self._places.acquire()
        try:
            return super().get_request()
        except OSError:
            self._places.release()
            raise

    def close_request(self, request: Any) -> None:
        super().close_request(request)
        self._places.release()

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Most are of a client that hung up, and must not fill the log."""


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = 10

    def do_GET(self) -> None:
        status, body = self._answer(self.server.pages.get(self.path.partition("?")[0]))
        self.send_response(status)
        self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
        self.end_headers()
        self.wfile.write(body)

    def _answer(self, page: Page | None) -> tuple[HTTPStatus, bytes]:
        if page is None:
            return HTTPStatus.NOT_FOUND, b""
        try:
            body = page()
        except Exception:
            structlog.get_logger().exception("page failed")
            return HTTPStatus.INTERNAL_SERVER_ERROR, b""
        return (HTTPStatus.SERVICE_UNAVAILABLE, b"") if body is None else (HTTPStatus.OK, body)

    def log_message(self, *_: object) -> None:
        pass

"""The three clouds' metadata services, on loopback: `cloud.py PORT NOTICE_FILE` serves by itself.

Each refuses a request without its header, as the real one does. Their clock is a day behind.
"""

import email.utils
import json
import os
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_TOKEN = "a-token"


def _now():
    return time.time() - 86400


class Cloud(ThreadingHTTPServer):
    def __init__(self, port=0, notice=lambda: None):
        super().__init__(("127.0.0.1", port), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.notice = notice
        """Gives the seconds left, or None."""
        self.nonsense = None
        """A status and a body for every request."""
        self.paths = []


class _Handler(BaseHTTPRequestHandler):
    def do_PUT(self):
        asked = self.path == "/latest/api/token"
        lifetime = self.headers["X-aws-ec2-metadata-token-ttl-seconds"]
        self._answer(*((200, _TOKEN) if asked and lifetime else (400, "")))

    def do_GET(self):
        left = self.server.notice()
        if self.path == "/latest/meta-data/spot/instance-action":
            self._answer(*self._aws(left))
        elif self.path == "/computeMetadata/v1/instance/preempted":
            allowed = self.headers["Metadata-Flavor"] == "Google"
            self._answer(200 if allowed else 403, "FALSE" if left is None else "TRUE")
        elif self.headers["Metadata"] != "true":
            self._answer(400, "")
        elif self.path == "/metadata/scheduledevents?api-version=2020-07-01":
            self._answer(200, json.dumps({"Events": list(_azure_events(left))}))
        else:
            named = self.path.startswith("/metadata/instance/compute/name?")
            self._answer(*((200, "Node_7") if named else (404, "")))

    def _aws(self, left):
        if self.headers["X-aws-ec2-metadata-token"] != _TOKEN:
            return 401, ""
        if left is None:
            return 404, ""
        end = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(_now() + left))
        return 200, json.dumps({"action": "terminate", "time": end})

    def _answer(self, status, body):
        self.server.paths.append(self.path)
        status, body = self.server.nonsense or (status, body)
        self.send_response(status)
        self.send_header("Location", f"{self.server.url}/elsewhere")
        self.end_headers()
        self.wfile.write(body.encode(errors="surrogateescape"))

    def date_time_string(self, timestamp=None):
        return email.utils.formatdate(_now(), usegmt=True)

    def log_message(self, *_):
        pass


def _azure_events(left):
    def event(kind, machine, seconds):
        start = email.utils.formatdate(_now() + seconds, usegmt=True) if seconds else ""
        return {"EventType": kind, "Resources": [machine], "NotBefore": start}

    yield event("Preempt", "node_70", 1)
    yield event("Freeze", "node_7", 1)
    if left is not None:
        yield event("Reboot", "node_7", 900)
        yield event("Preempt", "node_7", left)


if __name__ == "__main__":
    Cloud(int(sys.argv[1]), lambda: 20 if os.path.exists(sys.argv[2]) else None).serve_forever()

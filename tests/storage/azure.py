"""Azurite, Microsoft's emulator of Blob Storage, on a host whose network has no route out."""

import base64
import email.utils
import hmac
import http.client
import os
from pathlib import Path

from testbed import wait_until
from tests.storage.relay import Relay
from tests.storage.s3 import list_bucket

TOOLS = Path(os.environ.get("TESTBED_TOOLS", "/opt/reprise-test"), "azurite")
ACCOUNT = "tester"
PORT = 10000


class Azure:
    """With the container "bucket"."""

    secret = base64.b64encode(b"a key that no user may see").decode()

    def __init__(self, site, host):
        command = [
            *(TOOLS / "bin/node", TOOLS / "bin/azurite-blob", "--blobPort", str(PORT)),
            *("--inMemoryPersistence", "--disableTelemetry", "--silent"),
        ]
        log = site.logs / "azurite.log"
        with log.open("a") as output:
            accounts = {"AZURITE_ACCOUNTS": f"{ACCOUNT}:{self.secret}"}
            process = host.popen(command, env=accounts, stdout=output, stderr=output)

        def listens():
            assert process.poll() is None, log.read_text()
            return host.run(["ss", "-Hltn", f"sport = {PORT}"]).stdout

        wait_until(listens, 120, "Azurite")
        self.relay = Relay(host, PORT)
        self._make_container()

    def enlist(self, file, port=PORT, secret=secret):
        """Adds a new prefix to a list of buckets, and returns its URL."""
        url = f"az://bucket/{os.urandom(4).hex()}/reprise"
        entry = {"endpoint": f"http://127.0.0.1:{port}/{ACCOUNT}", "allow_http": True}
        list_bucket(file, url, **entry, account_name=ACCOUNT, account_key=secret)
        return url

    def _make_container(self):
        """obstore has no call for it, so the request is signed here."""
        path = f"/{ACCOUNT}/bucket"
        headers = {"x-ms-date": email.utils.formatdate(usegmt=True), "x-ms-version": "2023-11-03"}
        own = [f"{name}:{value}" for name, value in headers.items()]
        signed = "\n".join(["PUT", *[""] * 11, *own, f"/{ACCOUNT}{path}", "restype:container"])
        signature = hmac.digest(base64.b64decode(self.secret), signed.encode(), "sha256")
        headers["Authorization"] = f"SharedKey {ACCOUNT}:{base64.b64encode(signature).decode()}"
        connection = http.client.HTTPConnection("127.0.0.1", self.relay.port)
        connection.request("PUT", f"{path}?restype=container", headers=headers)
        reply = connection.getresponse()
        assert reply.status == 201, reply.read()
        connection.close()

"""A real S3 server on a host of the testbed, whose network has no route out."""

import json
import os
from pathlib import Path

from testbed import wait_until
from tests.storage.relay import Relay

WEED = Path(os.environ.get("TESTBED_TOOLS", "/opt/reprise-test"), "s3/bin/weed")
KEY_ID = "tester"
PORT = 8333


class S3:
    """With the bucket "bucket"."""

    secret = "a-secret-that-no-user-may-see"

    def __init__(self, site, host, bind="127.0.0.1"):
        self.folder = site.state / "s3"
        self._host, self._bind = host, bind
        self._log = site.logs / "s3.log"
        self.relay = Relay(host, PORT)
        self.folder.mkdir()
        keys = [{"accessKey": KEY_ID, "secretKey": self.secret}]
        admin = {"name": "tester", "credentials": keys, "actions": ["Admin"]}
        (self.folder / "users.json").write_text(json.dumps({"identities": [admin]}))
        self.start()
        wait_until(lambda: "created bucket" in self._shell("s3.bucket.create -name bucket"), 120)

    def start(self):
        command = [
            # Its parts meet at sockets in /tmp, whose names every other server has too.
            *("unshare", "--mount", "sh", "-ec", 'mount -t tmpfs tmpfs /tmp; exec "$@"', "sh"),
            *(WEED, "server", f"-dir={self.folder}", "-ip=127.0.0.1", "-master.telemetry=false"),
            *("-master.volumeSizeLimitMB=4000", "-volume.max=100", "-volume.minFreeSpace=0"),
            *("-master.heartbeatInterval=50ms", "-master.electionTimeout=200ms"),
            *("-s3", f"-s3.port={PORT}", "-s3.port.iceberg=0", "-s3.config=users.json"),
            f"-ip.bind={self._bind}",
        ]
        with self._log.open("a") as log:
            self._process = self._host.popen(command, cwd=self.folder, stdout=log, stderr=log)
        wait_until(self._listens, 120, "the S3 server")

    def kill(self):
        self._process.kill()
        self._process.wait()

    def enlist(self, file, port=PORT, secret=secret, url=None):
        """Adds a prefix, by default a new one, to a list of buckets, and returns its URL."""
        url = url or f"s3://bucket/{os.urandom(4).hex()}/reprise"
        entry = {"endpoint": f"http://127.0.0.1:{port}", "allow_http": True}
        entry |= {"access_key_id": KEY_ID, "secret_access_key": secret}
        list_bucket(file, url, **entry)
        return url

    def _shell(self, command):
        argv = [WEED, "shell", "-master=127.0.0.1:9333", "-filer=127.0.0.1:8888"]
        return self._host.run(argv, input=command, check=False).stdout

    def _listens(self):
        assert self._process.poll() is None, self._log.read_text()[-4000:]
        return self._host.run(["ss", "-Hltn", f"sport = {PORT}"]).stdout


def list_bucket(file, url, **entry):
    file.touch(0o600)
    with file.open("a") as text:
        print(f'["{url}"]', file=text)
        text.writelines(f"{key} = {json.dumps(value)}\n" for key, value in entry.items())

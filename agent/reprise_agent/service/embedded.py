"""An agent of the caller's own. It reads its settings from stdin, and ends with that pipe."""

import json
import os
import shutil
import signal
import sys
import time

from reprise_agent.image.keys import RootKey
from reprise_agent.service.server import leave, serving
from reprise_core.settings import Settings
from reprise_proto.errors import EXIT_REFUSED, RepriseError

_TIDY_SECONDS = 3600


def main() -> None:
    # A scheduler may send this to all of a job's processes, at the moment that we matter most.
    signal.signal(signal.SIGTERM, lambda *_: None)
    settings = Settings(**json.loads(sys.stdin.readline()))
    RootKey.create(settings.key_file)
    with serving(settings, settings.runtime_dir.parent) as registry:
        os.write(sys.stdout.fileno(), b"ready\n")
        sys.stdin.read()
        deadline = time.monotonic() + _TIDY_SECONDS
        while not registry.idle and time.monotonic() < deadline:
            time.sleep(0.02)
    shutil.rmtree(settings.runtime_dir, ignore_errors=True)
    leave()


if __name__ == "__main__":
    try:
        main()
    except RepriseError as error:
        print(error)
        sys.exit(EXIT_REFUSED)

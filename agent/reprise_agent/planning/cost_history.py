"""Where a node keeps its experience: one file for each user and store, so none misleads another.

It is advice. A file that is lost, or an update that loses a race, costs only some caution.
"""

import contextlib
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from google.protobuf.message import DecodeError

from reprise_agent.linux.replace import replace_file
from reprise_proto.v1.pacing_pb2 import Experience

_SAMPLES_KEPT = 24


@dataclass(frozen=True)
class CostHistory:
    path: Path

    @classmethod
    def of(cls, shared_dir: Path, uid: int, store: str) -> "CostHistory":
        digest = hashlib.sha256(store.rstrip("/").encode()).hexdigest()[:16]
        return cls(shared_dir / "experience" / f"{uid}-{digest}")

    def read(self) -> Experience:
        try:
            return Experience.FromString(self.path.read_bytes())
        except (OSError, DecodeError):
            return Experience()

    @contextlib.contextmanager
    def changing(self) -> Iterator[Experience]:
        experience = self.read()
        yield experience
        del experience.samples[:-_SAMPLES_KEPT]
        with contextlib.suppress(OSError):
            self.path.parent.mkdir(0o700, exist_ok=True)
            replace_file(self.path, experience.SerializeToString())

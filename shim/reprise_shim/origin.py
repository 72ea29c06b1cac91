"""How a run was started, beside its command. Only digests leave, since values may be secrets."""

import hashlib
import os
import stat
import uuid
from collections.abc import Mapping, Sequence

from reprise_proto.problems import printable
from reprise_proto.v1.agent_pb2 import RegisterRequest
from reprise_proto.v1.record_pb2 import Origin, Pass
from reprise_shim import named_files
from reprise_shim.variables import set_by_person


def origin_of(command: Sequence[str], variables: Mapping[str, str]) -> Origin:
    files = named_files.digests(command, variables)
    return Origin(
        files={printable(name): digest for name, digest in files.items()},
        variables={printable(n): _digest(value) for n, value in set_by_person(variables).items()},
    )


def pass_of(request: RegisterRequest, variables: Mapping[str, str], *, named: bool) -> Pass:
    job, folder = request.description, os.getcwd()
    seen = Pass(id=str(uuid.uuid4()), identity=job.identity, attempt=job.attempt, named=named)
    seen.asked_name, seen.command = request.job.name, _digest(b"\0".join(job.command))
    seen.facts.update({f"${name}": digest for name, digest in request.origin.variables.items()})
    place = folder
    for scratch in filter(None, map(variables.get, ("SLURM_TMPDIR", "TMPDIR"))):
        place = place.removeprefix(os.path.realpath(scratch))
    seen.facts["folder"] = _digest(place)
    for fd, fact in enumerate(("input", "output")):
        mode, path = os.fstat(fd).st_mode, os.readlink(f"/proc/self/fd/{fd}")
        seen.piped |= stat.S_ISFIFO(mode)
        if stat.S_ISREG(mode) and os.fstat(fd).st_nlink:
            seen.facts[fact] = _digest(path.removeprefix(folder))
    return seen


def _digest(value: str | bytes) -> bytes:
    return hashlib.blake2s(os.fsencode(value), digest_size=12).digest()

"""What the libraries in `criu dump` ask of the worker, once the job is frozen."""

import contextlib
import struct
from functools import cached_property

from reprise_agent.criu import system_v
from reprise_agent.criu.deleted_mappings import DeletedMappings
from reprise_agent.linux.credentials import User
from reprise_core.linux import syscalls
from reprise_core.linux.processes import Process


class Answers(contextlib.ExitStack):
    def __init__(self, init: Process, user: User) -> None:
        super().__init__()
        self.system_v: list[system_v.Object] = []
        self._init = init
        self._user = user

    def answer(self, question: str) -> int | None:
        match question.split():
            case ["system-v"]:
                return self._list_system_v()
            case ["mapping", pid, span]:
                return self._mappings.file_of(int(pid), int(span.partition("-")[0], 16))
        return None

    def _list_system_v(self) -> int:
        self.system_v = system_v.objects_of(self._init, self._user)
        file = self.enter_context(open(syscalls.memory_file("system-v"), "wb", buffering=0))  # noqa: SIM115
        places = ((system_v.KINDS.index(found.kind), found.id) for found in self.system_v)
        file.write(b"".join(struct.pack("ii", *place) for place in places))
        return file.fileno()

    @cached_property
    def _mappings(self) -> DeletedMappings:
        return DeletedMappings(self._init.tree(), self)

"""The steps of a checkpoint and of a restore at which a job's parts must agree."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Protocol

from reprise_agent.group.network import JobNetwork, Names
from reprise_agent.history.claim import Claim
from reprise_agent.image.packer import Method
from reprise_agent.image.writer import Writer
from reprise_agent.linux.network import Address
from reprise_proto.v1.image_pb2 import Part
from reprise_proto.v1.worker_pb2 import Outcome, ProcessId

Phase = Callable[[str], AbstractContextManager[None]]
Progress = Callable[[int], int]
Exchange = Callable[[bytes], list[bytes]]


class Coordinator(Protocol):
    is_peer: Callable[[Address], bool] | None
    """Whether an address is another part's. None if there is no other."""
    stops_at_once: bool
    """No process of the job can have missed the news of a stop, and run on."""

    def round(self) -> AbstractContextManager[bool]:
        """One try at a checkpoint. False if it was to join one that is over by now."""

    def join_exchange(self) -> Exchange:
        """Before `new_writer`. Each call of it gives what all parts that joined have passed."""

    def new_writer(self, claim: Claim, method: Method, reason: str) -> Writer:
        """Nobody freezes until all have come."""

    def link_down(self) -> AbstractContextManager[None]:
        """Inside, no packet passes between the parts."""

    def barrier(self, stage: str) -> None: ...

    def agree(self, stop: str) -> str:
        """Why the job stops, if any part is to. Asked once all is captured."""

    def commit(self, writer: Writer, part: Part, why: str, moved: Progress, told: Outcome) -> None:
        """Puts the checkpoint's summary into `told`."""

    def undo(self) -> None:
        """After a worker has died in a round."""

    def gathered(self, descriptors: Mapping[str, int]) -> AbstractContextManager[None]:
        """Entered once all the parts are there, to be started or restored."""

    def start(self) -> ProcessId | None:
        """Of a job without checkpoints. Returns init, unless the shim is to start it."""

    def attempt(self) -> AbstractContextManager[None]:
        """One try at a restore."""

    def await_files(self) -> None:
        """Before this part puts its files back."""

    def network(self, names: Names) -> AbstractContextManager[JobNetwork | None]:
        """Entered once the files are back. None for the shim's own namespaces."""

    def connect(self, network: JobNetwork | None) -> None:
        """Once the job runs."""


class Solo:
    """A job on one node agrees with itself at once."""

    is_peer: Callable[[Address], bool] | None = None
    stops_at_once = True

    @contextmanager
    def round(self) -> Iterator[bool]:
        yield True

    def join_exchange(self) -> Exchange:
        return lambda own: [own]

    def new_writer(self, claim: Claim, method: Method, reason: str) -> Writer:
        return claim.new_checkpoint(method)

    def link_down(self) -> AbstractContextManager[None]:
        return nullcontext()

    def barrier(self, stage: str) -> None:
        pass

    def agree(self, stop: str) -> str:
        return stop

    def commit(self, writer: Writer, part: Part, why: str, moved: Progress, told: Outcome) -> None:
        told.checkpoint.CopyFrom(writer.commit(part, why, moved))

    def undo(self) -> None:
        pass

    def gathered(self, descriptors: Mapping[str, int]) -> AbstractContextManager[None]:
        return nullcontext()

    def start(self) -> ProcessId | None:
        return None

    def attempt(self) -> AbstractContextManager[None]:
        return nullcontext()

    def await_files(self) -> None:
        pass

    def network(self, names: Names) -> AbstractContextManager[JobNetwork | None]:
        return nullcontext()

    def connect(self, network: JobNetwork | None) -> None:
        pass

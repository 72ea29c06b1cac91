"""The job whose checkpoint a run begins from: its own, or with `--from` another."""

from collections.abc import Callable
from dataclasses import dataclass

from reprise_agent.history.catalog import Catalog
from reprise_agent.history.history import History
from reprise_agent.runs.messages import Adopted
from reprise_agent.runs.run import Run
from reprise_proto.errors import Cause, RepriseError
from reprise_proto.summaries import as_typed
from reprise_proto.v1.agent_pb2 import RegisterRequest, RegisterResponse, ReleaseRequest
from reprise_proto.v1.process_pb2 import Channel
from reprise_proto.v1.record_pb2 import JobRecord


@dataclass(frozen=True)
class Source:
    history: History
    record: JobRecord
    part: int = 0

    @classmethod
    def find(
        cls, catalog: Catalog, request: RegisterRequest, say: Callable[[str], None]
    ) -> "Source":
        """The one that `--from` names."""
        name, job = request.source, request.description
        if name == request.job.name or job.scheduling.notify_signal:
            raise RepriseError(
                "--from makes a new job from a checkpoint.",
                "Give the new one a --name of its own, and no --notify.",
                Cause.INVALID_ARGUMENT,
            )
        history = catalog.open(name)
        record = history.read(say) if history else None
        if not (history and record and record.checkpoints):
            raise RepriseError(
                f'there is no checkpoint of "{name}" in the store {request.job.store}.',
                "Run that job until it is warm, and stop it with `reprise checkpoint NAME --stop`.",
                Cause.NOT_FOUND,
            )
        if job.command and job.command != record.job.command:
            raise RepriseError(
                f'"{name}" is a checkpoint of another command: {as_typed(record.job)}',
                "With --from, leave the command out.",
                Cause.INVALID_ARGUMENT,
            )
        source = cls(history, record)
        if any(channel.kind == Channel.KIND_FILE for channel in source._channels()[:1]):
            say(
                f'the input of "{name}" was a file and not a pipe, so this job reads that file too.'
            )
        return source

    def pass_on(self, request: RegisterRequest, response: RegisterResponse) -> None:
        """What was settled when its processes started, whatever this run asks for."""
        request.description.command[:] = self.record.job.command
        request.portable = self.record.job.scheduling.portable
        response.plan = RegisterResponse.PLAN_CONTINUE
        response.channels.extend(self._channels())

    def copy_into(self, run: Run) -> None:
        """The run must be supervised already, since this takes long. A failure ends it."""
        try:
            with self.history.open_checkpoint(self.record.checkpoints[0].sequence) as reader:
                run.tell(Adopted(run.claim.adopt(reader)))
        except RepriseError:
            run.release(ReleaseRequest(interrupted=True))
            raise

    def _channels(self) -> list[Channel]:
        """Their kinds never change. If no manifest opens, the restore will say why."""
        for checkpoint in self.record.checkpoints:
            try:
                with self.history.open_checkpoint(checkpoint.sequence, self.part) as reader:
                    return list(reader.manifest.parts[0].process.channels)
            except RepriseError:
                continue
        return []

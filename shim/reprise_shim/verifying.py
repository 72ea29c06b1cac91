"""Having an agent read a job's checkpoints back, and showing how far it is."""

import contextlib
import os
import threading

from reprise_agent.settings import Settings
from reprise_proto.errors import RepriseError
from reprise_proto.v1 import agent_pb2 as api
from reprise_shim.asking import ask
from reprise_shim.connection import Connection
from reprise_shim.progress import Progress
from reprise_shim.voice import Voice


def verify(settings: Settings, job: api.JobName) -> api.VerifyResponse:
    with contextlib.ExitStack() as stack:
        progress = Progress(Voice(settings.as_json))
        stack.callback(progress.clear)

        def question(agent: Connection) -> api.VerifyResponse:
            threading.Thread(target=_follow, args=[agent, job.name, progress], daemon=True).start()
            return agent.call(agent.stub.Verify, api.VerifyRequest(job=job))

        return ask(settings, question)


def _follow(agent: Connection, name: str, progress: Progress) -> None:
    with contextlib.suppress(RepriseError, ValueError):  # The latter: the channel closed.
        for event in agent.client.events(api.EventsRequest(name=name)):
            if event.operation_id == "verify" and event.owner == os.getuid():
                progress.show(f'verifying "{name}"', event)

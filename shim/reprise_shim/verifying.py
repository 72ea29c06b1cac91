"""Having an agent read a job's checkpoints back, and showing how far it is."""

from reprise_agent.settings import Settings
from reprise_proto.v1 import agent_pb2 as api
from reprise_shim.asking import ask, showing
from reprise_shim.connection import Connection


def verify(settings: Settings, job: api.JobName) -> api.VerifyResponse:
    def question(agent: Connection) -> api.VerifyResponse:
        with showing(settings, agent, "verifying", job.name, "verify"):
            return agent.call(agent.stub.Verify, api.VerifyRequest(job=job))

    return ask(settings, question)

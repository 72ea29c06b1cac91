"""A site whose agents listen for schedulers, and its administrator."""

import contextlib
import json
import os
from pathlib import Path

import pytest

from reprise_agent.service.authority import Authority
from reprise_proto.errors import Cause, RepriseError
from reprise_proto.scheduler import Scheduler
from reprise_proto.v1.scheduler_pb2 import LiveJob
from testbed import Site, wait_until
from testbed.users import USERS
from tests.desk import PATIENCE, REPRISE, stages
from tests.storage.relay import Relay

TOOLS = Path(os.environ.get("TESTBED_TOOLS", "/opt/reprise-test"), "grpc/bin")
PORT = 790
ALICE, BOB = USERS["alice"], USERS["bob"]
SLOW = ("--max-bandwidth", "2MB/s")
INCOMPRESSIBLE = "memory = bytearray(os.urandom({} << 20)); print('one'); pause(0); print('two')"


class Centre:
    def __init__(self, stack, config="", reprise=REPRISE):
        config = f'heartbeat = "8s"\napi-listen = "0.0.0.0:{PORT}"\n{config}'
        self.site = stack.enter_context(Site(reprise, agent_config=config))
        self.a = self.site.add_host("a", own_network=True)
        self.authority = Authority(self.site.config / "authority")
        self.operator = self.certify("sched", "operator")
        self.relays = {}
        self._stack = stack
        self._reprise = reprise

    def add_b(self):
        """The hosts share /etc/reprise, and so one certificate."""
        self.admin("certify", "a", "/etc/reprise/tls", "--role=node", "--alias=b")
        return self.site.add_host("b", own_network=True)

    def admin(self, *words, **options):
        return self.a.run([self._reprise, "agent", *words], **options)

    def certify(self, name, role, seconds=3600):
        folder = self.site.state / "clients" / name
        self.authority.issue(name, role, [], seconds, folder)
        return folder

    def port(self, host="a"):
        if host not in self.relays:
            self.relays[host] = Relay(self.site.hosts[host], PORT)
            self._stack.callback(self.relays[host].close)
        return f"127.0.0.1:{self.relays[host].port}"

    def client(self, certificates=None, host="a"):
        return Scheduler.remote(self.port(host), certificates or self.operator, node_name=host)

    def grpcurl(self, *words, certificates=None, check=True):
        folder = certificates or self.operator
        files = [f"-cacert={folder}/ca.crt", f"-cert={folder}/tls.crt", f"-key={folder}/tls.key"]
        return self.a.run([TOOLS / "grpcurl", *files, *words], check=check)

    def call(self, method, request, *flags, check=True, **options):
        """Through grpcurl: the response, or without `check` what it said."""
        words = [*flags, "-d", json.dumps(request), f"a:{PORT}", f"reprise.v1.Scheduler/{method}"]
        done = self.grpcurl(*words, check=check, **options)
        return json.loads(done.stdout) if check else done.stderr


def listed(node, desk, state=LiveJob.STATE_RUNNING):
    """Waits until the desk's job is in that state."""

    def found():
        return [job for job in node.jobs().jobs if (job.job.name, job.state) == (desk.name, state)]

    return wait_until(found, PATIENCE, f"{desk.name} to be listed")[0]


def begin(node, desk, *flags, megabytes=2):
    running = desk.start(stages(1, megabytes), *flags).wait_for("stage 0")
    return running, listed(node, desk)


def begin_slow(node, desk, megabytes, *flags):
    """A job whose checkpoint takes half a second for each megabyte, and some more."""
    command = desk.script(INCOMPRESSIBLE.format(megabytes))
    return desk.reach(desk.start(command, *SLOW, *flags), 0), listed(node, desk)


@contextlib.contextmanager
def refusal(cause, match=None):
    with pytest.raises(RepriseError, match=match) as caught:
        yield
    assert caught.value.cause is Cause[cause], caught.value

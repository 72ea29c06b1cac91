"""What a site agent shows of itself, and to whom."""

import ipaddress
from typing import Annotated

from reprise_core.options.fields import Options, Parser
from reprise_core.options.values import AGENT_ONLY, PATH, Location, Switch, text_of, whole_number


def _address(value: object) -> str:
    try:
        return str(ipaddress.ip_address(text_of(value).strip().strip("[]")))
    except ValueError:
        raise ValueError('expected an IP address without a port, or "::" for all') from None


class MonitoringOptions(Options):
    """The defaults that are None differ in Kubernetes."""

    http_address: Annotated[Annotated[str, Parser(_address)] | None, AGENT_ONLY] = None
    http_port: Annotated[int, whole_number(1, 65535), AGENT_ONLY] = 9464
    metrics_per_job: Annotated[Switch | None, AGENT_ONLY] = None
    audit_log: Annotated[Location | None, PATH, AGENT_ONLY] = None
    watch: Switch = False

"""What a site agent shows of itself, and to whom."""

import ipaddress
from typing import Annotated

from pydantic import BaseModel, Field, PlainValidator

from reprise_core.options.values import AGENT_ONLY, PATH, Location, Switch, text_of


def _address(value: object) -> str:
    try:
        return str(ipaddress.ip_address(text_of(value).strip().strip("[]")))
    except ValueError:
        raise ValueError('expected an IP address without a port, or "::" for all') from None


class MonitoringOptions(BaseModel):
    """The defaults that are None differ in Kubernetes."""

    http_address: Annotated[Annotated[str, PlainValidator(_address)] | None, AGENT_ONLY] = None
    http_port: Annotated[int, Field(gt=0, lt=1 << 16), AGENT_ONLY] = 9464
    metrics_per_job: Annotated[Switch | None, AGENT_ONLY] = None
    audit_log: Annotated[Location | None, PATH, AGENT_ONLY] = None
    watch: Switch = False

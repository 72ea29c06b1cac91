"""Real hosts, site agents and Slurm on one machine, sealed off from it. Needs root."""

from testbed.cluster import Cluster
from testbed.host import Host
from testbed.namespaces import Site
from testbed.waiting import wait_until

__all__ = ["Cluster", "Host", "Site", "wait_until"]

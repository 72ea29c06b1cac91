"""A site of virtual machines, which looks like a real cluster where namespaces cannot."""

from testbed.vm.guest import Guest, Hardware
from testbed.vm.site import VirtualSite

__all__ = ["Guest", "Hardware", "VirtualSite"]

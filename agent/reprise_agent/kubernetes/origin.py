"""What a person has set in a pod, as against what differs in every pod of one template."""

import re

from reprise_core.apiserver.pod import Container, Pod
from reprise_proto.v1.record_pb2 import Origin

_SERVICE = "_SERVICE_HOST"
_SERVICE_LINK = re.compile(r"(\w+?)_(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT(_[0-9]+_\w+)?)")


def adapt_origin(origin: Origin, pod: Pod, container: Container) -> None:
    """Of the shim's, which knows the container's variables and not where they come from."""
    own = {variable.name: variable for variable in container.env}
    others = origin.variables.keys() - own.keys()
    services = {name.removesuffix(_SERVICE) for name in others if name.endswith(_SERVICE)}
    for name in list(origin.variables):
        link = _SERVICE_LINK.fullmatch(name)
        if own[name].varies if name in own else link and link[1] in services:
            del origin.variables[name]
    sources = {volume.name: volume.source for volume in pod.spec.volumes}
    for mount in container.volume_mounts:
        source = f"{sources.get(mount.name, '')}/{mount.sub_path}"
        origin.files[f"the volume at {mount.mount_path}"] = source.encode()

"""Keeping OpenSSL out of the shim, where it would hold megabytes for the life of every job.

gRPC and pydantic import modules that load it if they can, and that work without it.
"""

import importlib
import importlib.util
import sys

_BINDINGS = ("_hashlib", "ssl")


def leave_out(*modules: str) -> None:
    """Imports those without it. `import ssl` still works afterwards."""
    if not importlib.util.find_spec("_md5"):  # Red Hat's Python has no hashes but OpenSSL's.
        return
    hidden = [name for name in _BINDINGS if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        for name in modules:
            importlib.import_module(name)
    finally:
        for name in hidden:
            del sys.modules[name]

"""Keeping OpenSSL out of the shim, where it would hold megabytes for the life of every job.

pydantic and gRPC import modules that load it if they can, and that work without it.
"""

import importlib
import importlib.util
import sys

_WOULD_LOAD_IT = ("asyncio", "hashlib", "hmac", "http.client")
_BINDINGS = ("_hashlib", "ssl")


def leave_out() -> None:
    """To be called before those imports. `import ssl` still works afterwards."""
    if not importlib.util.find_spec("_md5"):  # Red Hat's Python has no hashes but OpenSSL's.
        return
    hidden = [name for name in _BINDINGS if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        for name in _WOULD_LOAD_IT:
            importlib.import_module(name)
    finally:
        for name in hidden:
            del sys.modules[name]

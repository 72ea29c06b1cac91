"""The `reprise` command.

A shim is started without Typer, which a restore would wait for, and which would stay in memory for
the life of the job. Typer has all else, a shim's help and its mistakes too.
"""

import gc
import sys

from reprise_proto.errors import EXIT_REFUSED, RepriseError

_INTERRUPTED = 130


def main() -> None:
    try:
        if sys.argv[1:2] in (["run"], ["sbatch"]):
            gc.disable()  # Loading makes no garbage.
            from reprise_shim import openssl

            openssl.leave_out("asyncio", "hashlib", "hmac")
            from reprise_cli import shims

            gc.freeze()
            gc.enable()
            if (status := shims.start(sys.argv[1], sys.argv[2:])) is not None:
                sys.exit(status)
        from reprise_cli.verbs import dispatch

        dispatch()
    except RepriseError as error:
        from reprise_shim.reporter import Reporter

        Reporter()(str(error))
        sys.exit(EXIT_REFUSED)
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
    except BrokenPipeError:
        sys.exit(1)

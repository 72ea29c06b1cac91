"""A user's command under what only root, or a setuid sandbox, can set up."""

import shlex

from tests.desk import REPRISE, Running

# Lets every call through.
FILTERED = [
    "/usr/bin/python3",
    "-c",
    """
import ctypes, os, struct, sys
allow = ctypes.create_string_buffer(struct.pack("HBBI", 0x06, 0, 0, 0x7FFF0000))
assert ctypes.CDLL(None).prctl(22, 2, struct.pack("HP", 1, ctypes.addressof(allow))) == 0
os.execvp(sys.argv[1], sys.argv[1:])
""",
]


def with_mounts(*commands):
    script = "\n".join([*(shlex.join(map(str, words)) for words in commands), 'exec "$@"'])
    return ["unshare", "--mount", "--propagation=slave", "sh", "-ec", script, "sh"]


def start_under(desk, sandbox, command, groups="--init-groups", name=None, flags=()):
    """`sandbox` is a prefix that root runs."""
    become = ["setpriv", f"--reuid={desk.user}", f"--regid={desk.user}", groups]
    run = [REPRISE, "run", "--name", name or desk.name, *flags, "--", *command]
    out, err = desk.folder / "out", desk.write(f"err-{len(desk.started)}")
    if not out.exists():
        desk.write("out")
    with out.open("a") as stdout, err.open("a") as stderr:
        process = desk.host.popen(
            [*sandbox, *become, *run],
            cwd=desk.folder,
            env=desk.env | {"HOME": desk.folder.parent},
            stdout=stdout,
            stderr=stderr,
        )
    desk.started.append(process)
    return Running(process, out, err, desk.host)

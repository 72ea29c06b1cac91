"""Which of a job's files its mappings are taken to be of."""

import subprocess
import sys

from reprise_agent.files.containers import Binds
from reprise_agent.files.usage import find_uses
from reprise_agent.files.view import view_of
from reprise_agent.linux.credentials import User
from reprise_proto.v1.criu_pb2 import File, Regular

MAPS = """
import mmap, os, subprocess, sys
for folder in ("one", "two"):
    os.mkdir(folder)
    subprocess.run(["mount", "-t", "tmpfs", "none", folder], check=True)
    open(folder + "/file", "w").write("text")
assert os.stat("one/file").st_ino == os.stat("two/file").st_ino
with open("one/file", "r+") as file:
    kept = mmap.mmap(file.fileno(), 0)
os.link("one/file", "one/link")
os.unlink("one/file")
print(flush=True)
sys.stdin.read()
"""


def test_a_file_is_not_taken_for_another_with_its_inode_number(tmp_path):
    command = ["unshare", "--mount", sys.executable, "-c", MAPS]
    link, other = bytes(tmp_path / "one/link"), bytes(tmp_path / "two/file")
    files = [File(id=n, regular=Regular(name=name)) for n, name in enumerate([link, other])]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=tmp_path, **pipes) as job:
        assert job.stdout.readline()
        with view_of(job.pid, User.current()) as view:
            uses = find_uses(view, [job.pid], files, [], Binds([], job.pid))
    assert (uses[link].written, uses[other].mapped) == (True, False)

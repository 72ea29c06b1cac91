"""Random programs of file operations on NFS, whose node loses power."""

import shlex

from testbed.vm.guest import wait_for
from tests.site.job import MARKS
from tests.undo.crashes import PROGRAMS

pytestmark = MARKS

SEEDS = range(2000, 2010)
LISTING = "find case-* ! -name '.nfs*' -printf '%p %y %m %l\\n' -type f -exec md5sum {} + | sort"


def test_random_programs_after_a_power_cut(vms, new_job):
    job = new_job("steps.py")
    job.write("operations.py", (PROGRAMS / "operations.py").read_text())
    programs = "; ".join(f"python3 -IS operations.py {seed} 4 & :" for seed in SEEDS)
    job.command = shlex.join(["bash", "-c", f"{programs}; wait"])

    def await_file(name):
        path = f"/srv/home/alice/{job.name}/{name}"
        wait_for(lambda: not vms.head.run(f"test -e {path}", check=False).returncode, name)

    def finish_phase(phase):
        job.write(f"go-{phase}")
        for seed in SEEDS:
            await_file(f"done-{seed}-{phase}")

    first, second = vms.nodes
    job.start(first)
    finish_phase(0)
    job.checkpoint(first)
    finish_phase(1)
    job.write("go-2")
    await_file(f"done-{SEEDS[0]}-2")
    first.cut_power()
    job.start(second).wait_for("continuing", "err").write("go")
    assert job.ends() == "0"
    job.uninterrupted()
    found, plain = (job.shell(vms.head, f"cd {top}; {LISTING}").stdout for top in (".", "plain"))
    assert found == plain
    assert [job.read(f"starts-{seed}") for seed in SEEDS] == ["x"] * len(SEEDS)

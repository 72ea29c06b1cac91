"""What a step is offered, and what is refused at submission."""

import sys

import pytest

from reprise_proto.errors import RepriseError
from reprise_shim.slurm import policy, srun_checks
from reprise_shim.slurm.mpi import choice, evidence
from reprise_shim.slurm.mpi.choice import Offer
from reprise_shim.slurm.step import Step

pytestmark = pytest.mark.mpi

PMI, BOTH = Offer(pmi=True), Offer(pmi=True, pmix=True)


@pytest.mark.parametrize(
    ("option", "variable", "default", "tasks", "visible", "expected"),
    [
        ("", "", "", 2, False, None),
        ("", "", "none", 2, True, BOTH),
        ("", "", "none", 1, True, None),
        ("none", "pmi2", "pmix", 2, True, None),
        ("", "none", "pmix", 2, True, None),
        ("pmi2", "pmix", "pmix", 2, False, PMI),
        ("", "pmi2", "pmix", 1, False, PMI),
        ("", "", "pmi2", 2, True, BOTH),
        ("", "", "pmix_v3", 2, False, Offer(pmix=True)),
        ("pmix", "", "cray_shasta", 2, False, Offer(pmix=True, needs_pmix=True)),
        ("", "", "pmix", 2, True, Offer(pmi=True, pmix=True, needs_pmix=True)),
        ("", "", "cray_shasta", 1, False, None),
    ],
)
def test_the_offer(option, variable, default, tasks, visible, expected):
    step = Step.parse([f"--mpi={option}", "x"] if option else ["x"])
    variables = {choice.VARIABLE: variable, choice.DEFAULT: default}
    assert choice.offer(step, variables, tasks, visible=visible) == expected


@pytest.mark.parametrize(("shown", "default"), [("pmix_v4", "pmix_v4"), ("(null)", "none")])
def test_the_sites_default_is_read(shown, default):
    assert policy.mpi_default(policy.configuration(f"MpiDefault      = {shown}\n")) == default


FILES = {
    "linked": "\x7fELF\0libmpi.so.40\0",
    "plain": "\x7fELF\0libc.so.6\0",
    "pi.py": "#!/usr/bin/env python3\nimport os, mpi4py.MPI\n",
    "train.py": "# from mpi4py import MPI\nimport torch\n",
    "wrapper": "#!/bin/sh\n./linked\n",
}


@pytest.mark.parametrize(
    ("line", "visible"),
    [
        ("./linked", True),
        ("linked", True),
        ("env A=b timeout -k 1 5 ./linked", True),
        ("./pi.py", True),
        ("PYTHON -u -W ignore pi.py -m x", True),
        ("PYTHON -m pi", True),
        ("PYTHON -m mpi4py.futures train.py", True),
        ("PYTHON -c x=1;import\tmpi4py", True),
        ("PYTHON train.py pi.py", False),
        ("PYTHON -m torch.distributed.run pi.py", False),
        ("PYTHON", False),
        ("./plain ./linked", False),
        ("./wrapper", False),
        ("missing ./linked", False),
    ],
)
def test_what_is_visibly_an_mpi_program(tmp_path, line, visible):
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    command = line.replace("PYTHON", sys.executable).split(" ")
    program = evidence.program_of(command, {"PATH": "/usr/bin:/bin"}, str(tmp_path))
    assert evidence.shows_mpi(program, str(tmp_path)) == visible


def check(text, default="none", **variables):
    script = text if text.startswith("#!") else f"#!/bin/bash\n{text}"
    srun_checks.check(script.encode(), {"SLURM_NTASKS": "2", **variables}, 1, lambda: default)


@pytest.mark.parametrize(
    ("script", "complaint"),
    [
        ("srun --pty bash", "`srun --pty bash` would fail: --pty needs Slurm's own"),
        ("module load x\nsrun -n 2 \\\n  --mpi 'cray_shasta' a $X >log 2>&1", "from --mpi"),
        ("srun --multi-prog $CONF | tee log", "--multi-prog"),
        ("cd x || exit\n[ -e y ] || exit 1\nsrun --ntaks=2 a &", "Did you mean --ntasks"),
        ("if a; then\n b $(c)\nfi # it's\ncat <<'E'\nif\nE\nsrun --pty a", "--pty"),
        ("case $1 in\na) b;;\nesac\nf() {\n:\n}\nsrun --pty a", "--pty"),
        ("export SLURM_MPI_TYPE=cray_shasta\nsrun -n2 a", "from SLURM_MPI_TYPE"),
    ],
)
def test_lines_that_are_sure_to_fail(script, complaint):
    with pytest.raises(RepriseError, match=complaint):
        check(script)


def test_a_type_from_outside_the_script():
    with pytest.raises(RepriseError, match="cray_shasta, from the site's MpiDefault"):
        check("set -e\nN=1\nsrun a", "cray_shasta")
    with pytest.raises(RepriseError, match="cray_shasta, from SLURM_MPI_TYPE"):
        check("srun a", "pmix", SLURM_MPI_TYPE="cray_shasta")
    check("srun a", "cray_shasta", SLURM_MPI_TYPE="pmix")


@pytest.mark.parametrize(
    "script",
    [
        "echo no steps",
        "srun -n1 a",
        "srun --mpi=pmi2 a --pty",
        "srun --mpi=list",
        "srun $OPTIONS a",
        "srun -n $N a",
        "srun --mpi=cray_shasta $OPTIONS a",
        "SLURM_MPI_TYPE=pmi2 srun a",
        "export SLURM_MPI_TYPE=pmi2\nsrun a",
        "export SLURM_MPI_TYPE=$TYPE\nsrun a",
        "module load openmpi\nsrun a",
        "# srun --pty a",
        "  srun --pty a",
        "srun --pty a || b",
        "a &&\nsrun --pty a",
        "echo \\\nsrun --pty a",
        "echo 'a\nsrun --pty a\n'",
        'x="$(a "b")\nsrun --pty a\n"',
        "cat >next.sh <<-E\nsrun --pty a\n\tE",
        "if false; then\nsrun --pty a\nfi",
        "for x in; do\necho done\nsrun --pty a\ndone",
        "unused() {\nsrun --pty a\n}",
        "function unused {\nsrun --pty a\n}",
        "case a in\nb)\nsrun --pty a\nesac",
        "exit 0\nsrun --pty a",
        "exec a\nsrun --pty a",
        "srun() { :; }\nsrun --pty a",
        "#!/usr/bin/python3\nsrun --pty",
    ],
)
def test_scripts_that_may_work_are_let_through(script):
    check(script, "cray_shasta")

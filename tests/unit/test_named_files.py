"""Which files count as a command's program and settings."""

import os

import pytest

from reprise_shim.named_files import digests

FILES = {
    "job.sh": "# python old.py\ncd $WORK\n. env\nsrun python3 train.py --conf=a.yaml | tee b.json",
    "old.py": "",
    "b.json": "",
    "data.csv": "",
    "work/env": "",
    "work/a.yaml": "",
    "work/train.py": "import os, helper as h\nfrom net import (\n  layers,\n  other)",
    "work/helper.py": "",
    "work/unused.py": "",
    "work/net/__init__.py": "",
    "work/net/layers.py": "from . import ops\nfrom ..helper import x",
    "work/net/ops.py": "",
    "tool/__main__.py": "",
    "reads.py": "sys.path.append('work')\nimport unused, lib\nopen('work/a.yaml')\n"
    "open('b.json', 'w')",
    "src/lib.py": "",
    "bin/solver": "#!/bin/sh\n",
}
TRAINING = {
    f"work/{name}.py" for name in ["train", "helper", "net/__init__", "net/layers", "net/ops"]
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    os.chmod("bin/solver", 0o755)


def found(*command):
    return digests(
        command, {"WORK": "work", "PYTHONPATH": "src", "PATH": f"{os.getcwd()}/bin:/usr/bin"}
    )


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (["python3", "work/train.py", "data.csv", "--out", "b.json"], TRAINING),
        (["bash", "job.sh"], {"job.sh", "work/env", "work/a.yaml", *TRAINING}),
        (["sh", "-c", "python3 old.py >b.json"], {"old.py"}),
        (["python3", "-m", "tool", "b.json"], {"tool/__main__.py", "b.json"}),
        (["solver"], {"solver"}),
        (["python3", "reads.py"], {"reads.py", "work/unused.py", "src/lib.py", "work/a.yaml"}),
        (["./bin/solver", "a\0b.py", "x" * 5000 + ".py", "/dev/zero"], {"bin/solver"}),
    ],
)
def test_what_a_command_names(command, expected):
    assert set(found(*command)) == expected


def test_only_contents_count():
    before = found("solver")
    os.utime("bin/solver", (1, 1))
    assert found("solver") == before
    with open("bin/solver", "a") as file:
        file.write(" ")
    assert found("solver") != before

"""Reading a command line that is meant for Apptainer."""

import pytest

from reprise_shim.apptainer import Invocation


@pytest.mark.parametrize(
    ("line", "image", "command"),
    [
        ("exec a.sif python -u x", "a.sif", ["python", "-u", "x"]),
        ("-q -c my.conf run --nv -B a:b --pwd=/x -eB c a.sif", "a.sif", []),
        ("exec --nv docker://a:1 --nv", "docker://a:1", ["--nv"]),
        ("exec -B a:b", None, None),
        ("exec --help a.sif", None, None),
        ("exec instance://db psql", None, None),
        ("instance run a.sif db", None, None),
        ("build run a.def", None, None),
    ],
)
def test_apptainers_image_is_found_among_its_options(line, image, command):
    found = Invocation.parse(line.split(), lambda option: option.endswith("B"))
    assert (found and (found.image, found.command)) == (image and (image, command))

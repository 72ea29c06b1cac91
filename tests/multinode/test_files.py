"""Files that several parts of a job change, after a crash."""

import pytest

from testbed import wait_until
from tests.desk import PATIENCE
from tests.undo.crashes import shell

pytestmark = [pytest.mark.multinode, pytest.mark.slow]

PART = """
    mkdir /tmp/${home##*/}; echo 0 >/tmp/${home##*/}/count
    for step in 0 1 2; do
        echo $1 $step >>log; echo $step >draft-$1; mv draft-$1 last-$1
        mkdir -p all; mkdir all/$1-$step
        printf $step | dd of=table bs=1 seek=$((3 * $1 + step)) conv=notrunc status=none
        echo $(($(cat /tmp/${home##*/}/count) + 1)) >/tmp/${home##*/}/count
        touch at-$1-$step; pause $step
    done
    cat /tmp/${home##*/}/count
"""


@pytest.mark.parametrize("moves", [False, True], ids=["the same nodes", "others"])
def test_the_changes_of_all_parts_are_undone(group, hosts, moves):
    desk, job = group.desk, shell(group.desk, PART)

    def start(nodes):
        return [group.start_part(node, n, command=[*job, str(n)]) for n, node in enumerate(nodes)]

    def reach(step):
        wait_until(lambda: len(list(desk.folder.glob(f"at-?-{step}"))) == 2, PATIENCE, "both")

    parts = start(hosts[:2])
    reach(0)
    desk.checkpoint()
    desk.write("go-0")
    reach(1)
    parts[1].kill()
    desk.crash(parts[0])
    desk.write("go")
    group.parts = start(hosts[1:] if moves else hosts[:2])
    group.expect(0)
    assert sorted(desk.read("log").splitlines()) == [f"{n} {s}" for n in "01" for s in "012"]
    assert [desk.read(name) for name in ("table", "out-0", "out-1")] == ["012012", "3\n", "3\n"]
    assert desk.read("starts") == "xx"

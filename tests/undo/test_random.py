"""Random programs of file operations, checkpointed and crashed at random moments.

One job runs many programs side by side, each from a seed of its own. Half of them run without the
library, so that the seccomp filter sees all their calls.
"""

import random
import time

import pytest

from testbed import wait_until
from tests.desk import PATIENCE, PYTHON, Desk
from tests.undo.crashes import give, lose_node, tree

pytestmark = pytest.mark.faults

PHASES, PROGRAMS = 6, 20


def job_of(desk, seeds, pause):
    give(desk, "operations.py")
    give(desk, "bare.c")
    starts = (
        f"{'./bare' * (seed % 2)} {PYTHON} -IS operations.py {seed} {PHASES} {pause} & all+=($!)"
        for seed in seeds
    )
    desk.write("job.sh", "\n".join([*starts, "for one in ${all[@]}; do wait $one || exit; done"]))
    return ["bash", "job.sh"]


def try_programs(desks, number, count):
    chance, seeds = random.Random(number), range(PROGRAMS * number, PROGRAMS * number + count)
    desk, job = desks[0], job_of(desks[0], seeds, chance.choice([0.002, 0.02]))
    running, crashes = desk.start(job), 0

    def done(phase):
        assert running.process.poll() is None, running.said
        return len(list(desk.folder.glob(f"done-*-{phase}"))) == count

    for phase in range(PHASES - 1):
        desk.write(f"go-{phase}")
        if not phase:
            wait_until(lambda: done(0), PATIENCE, "the first phase")
        if not phase or chance.random() < 0.4:
            desk.checkpoint()
        time.sleep(chance.random() * 0.4)  # Not a wait: any moment will do.
        if phase and (chance.random() < 0.5 or (phase == PHASES - 2 and not crashes)):
            chance.choice([Desk.crash, lose_node])(desk, running)
            desk, crashes = chance.choice(desks), crashes + 1
            running = desk.start(job).wait_to_say("continuing")
    desk.write("go")
    running.expect(0)

    plain = Desk.new(desk.host, desk.user)
    plain.write("go")
    plain.run(job_of(plain, seeds, 0))
    for seed in seeds:
        assert tree(desk.folder / f"case-{seed}") == tree(plain.folder / f"case-{seed}"), seed
        assert desk.read(f"starts-{seed}") == "x"


def test_a_few_programs(desk, elsewhere):
    try_programs([desk, elsewhere], 0, 8)


@pytest.mark.slow
@pytest.mark.parametrize("number", range(1, 1 + 1000 // PROGRAMS))
def test_a_thousand_programs(desk, elsewhere, number):
    try_programs([desk, elsewhere], number, PROGRAMS)

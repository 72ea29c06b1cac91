"""The drill of an installed copy."""

import json

_SLOW_JOB = "import time\nfor second in range(90): print(second); time.sleep(1)"


def assert_passes(run, python):
    """`run` gives `reprise` its words. On a busy machine the drill's own job ends too soon."""
    for job in ((), ("--", python, "-uc", _SLOW_JOB)):
        done = run("drill", "--json", *job)
        assert done.stdout, done.stderr
        if (verdict := json.loads(done.stdout)["verdict"]) != "inconclusive":
            break
    print(done.args)
    assert (verdict, done.returncode) == ("passed", 0), done.stdout

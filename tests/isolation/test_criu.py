"""CRIU holds capabilities, so it runs and loads nothing that the job chooses."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from reprise_agent.criu.install.locate import find_criu
from reprise_agent.criu.program import CAPABILITIES, SEARCH_PATH
from reprise_core.linux import processes
from testbed import wait_until
from tests.desk import PATIENCE, PRODUCT, REPRISE, stages
from tests.isolation.sandbox import start_under, with_mounts


@pytest.fixture(scope="module")
def package():
    """The folder of the agent's code, as the testbed runs it."""
    script = "import reprise_agent; print(*reprise_agent.__path__)"
    found = subprocess.check_output([PRODUCT / "bin/python", "-I", "-c", script], text=True)
    return Path(found.strip())


def copy_for(desk, source):
    copy = desk.folder / "copy"
    (shutil.copytree if source.is_dir() else shutil.copy)(source, copy)
    desk.host.run(["chown", "-R", f"{desk.user}:", copy])
    return copy


@pytest.mark.parametrize(
    "covered",
    [
        "plugins",
        *(
            pytest.param(each, marks=pytest.mark.slow)
            for each in ("hook", "libc", "cache", "above")
        ),
    ],
)
def test_a_job_whose_mounts_cover_what_criu_loads_is_refused(desk, package, covered):
    path = {
        "plugins": package / "criu/plugins",
        "hook": package / "linux/reprise-native",
        "libc": Path(find_criu().command[0]),
        "cache": Path("/etc/ld.so.cache"),
        "above": package / "criu",
    }[covered].resolve()
    sandbox = with_mounts(["mount", "--bind", copy_for(desk, path), path])
    assert f"a {path} of its own" in start_under(desk, sandbox, ["touch", "ran"]).expect(125).said
    assert not (desk.folder / "ran").exists()


@pytest.mark.slow
def test_a_folder_of_the_users_is_refused_even_if_it_shows_the_right_files(desk):
    build = Path(find_criu().command[-1]).parent
    desk.shell(f"mkdir -p own/{build.name}")
    inner = ["mount", "--bind", build, desk.folder / "own" / build.name]
    sandbox = with_mounts(inner, ["mount", "--rbind", desk.folder / "own", build.parent])
    assert f"a {build.parent} of its own" in start_under(desk, sandbox, ["true"]).expect(125).said


@pytest.mark.slow
def test_a_cover_that_comes_later_stops_the_checkpoint_and_not_the_job(desk, package):
    job, plugins = stages(1), package / "criu/plugins"
    running = start_under(desk, with_mounts(), job).wait_for("stage 0")
    inside = ["nsenter", f"--target={running.pid}", "--mount"]
    desk.host.run([*inside, "mount", "--bind", copy_for(desk, plugins), plugins])
    assert f"a {plugins} of its own" in desk.refused("checkpoint", desk.name, "--stop")
    desk.host.run([*inside, "umount", plugins])
    running.evict()
    desk.finish(job)
    desk.assert_continued(job)


@pytest.mark.slow
def test_other_mounts_and_roots_own_copy_of_a_folder_are_no_obstacle(desk):
    """The second is what the keeper makes for a scratch folder that has moved."""
    build, stage = Path(find_criu().command[-1]).parent, Path("/run", desk.name)
    sandbox = with_mounts(
        ["mount", "-t", "tmpfs", "tmpfs", "/tmp"],
        ["mount", "--bind", "/usr/lib", "/usr/lib"],
        ["mount", "--mkdir", "-t", "tmpfs", "-o", "mode=755", "tmpfs", stage],
        ["mount", "--mkdir", "--bind", build, stage / build.name],
        ["mount", "--rbind", stage, build.parent],
    )
    job = stages(1)
    start_under(desk, sandbox, job).wait_for("stage 0").evict()
    desk.write("go")
    start_under(desk, sandbox, job).expect(0)
    desk.assert_continued(job)


@pytest.mark.slow
def test_criu_takes_nothing_from_the_jobs_environment_and_is_closed_to_its_user(desk):
    desk.shell("mkdir bin .criu")
    for name in ("criu", "sh", "iptables", "iptables-restore", "ip", "tar", "script"):
        desk.write(f"bin/{name}", f"#!/bin/sh\necho {name} >>{desk.folder}/obeyed\n", 0o755)
    config = desk.write(".criu/default.conf", f"action-script {desk.folder}/bin/script\n")
    desk.env = {"HOME": desk.folder, "CRIU_CONFIG_FILE": config, "CRIU_LIBS_DIR": desk.folder}
    desk.env["PATH"] = f"{desk.folder}/bin:{SEARCH_PATH}"
    job = desk.script("memory = os.urandom(100 << 20); print('one'); pause(0); print('two')")
    running = desk.reach(desk.start(job, "--max-bandwidth=20MB/s"), 0)

    (recorder,) = processes.children(running.process.pid)
    (init,) = processes.children(recorder)
    stop = desk.host.popen([REPRISE, "checkpoint", desk.name, "--stop"], user=desk.user)
    criu = wait_until(lambda: int(processes.status(init)["TracerPid"][0]), PATIENCE, "the freeze")
    status, variables = processes.status(criu), processes.environment(criu)
    peek = ["ls", f"/proc/{processes.inner_pid(criu)}/cwd/"]
    assert "Permission denied" in desk.run(peek, check=False).stderr
    assert set(status["Uid"]) == {str(desk.folder.stat().st_uid)}
    assert int(status["CapPrm"][0], 16) == sum(1 << number for number in CAPABILITIES)
    assert re.fullmatch(rb"/proc/self/fd/\d+", variables.pop(b"LD_PRELOAD"))  # The agent's own.
    assert set(filter(None, variables)) == {b"PATH", b"XDG_RUNTIME_DIR", b"REPRISE_HOLD"}
    assert variables[b"PATH"] == SEARCH_PATH.encode()
    assert stop.wait(PATIENCE) == 0

    running.expect(85)
    desk.finish(job)
    desk.assert_continued(job)
    assert not (desk.folder / "obeyed").exists()

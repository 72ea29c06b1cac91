"""Two hosts, a store, and one job that lives through many faults. It also says what must hold."""

import contextlib
import os
import re
import shutil
from subprocess import DEVNULL, PIPE

from reprise_agent.history import records
from reprise_agent.history.catalog import Catalog
from reprise_agent.image.keys import RootKey
from reprise_agent.image.manifest import load_manifest, manifest_path
from reprise_agent.linux.credentials import User
from reprise_agent.store.protocol import Missing
from reprise_core.linux import processes
from reprise_core.linux.processes import Process
from testbed import Site, wait_until
from testbed.users import USERS
from tests.desk import PATIENCE, REPRISE, Running
from tests.faults.disk import Disk
from tests.faults.kit import MOST_STAGES
from tests.faults.tripwire import FLAW
from tests.gpu.standin import GpuNode

_ALICE = User(USERS["alice"], USERS["alice"], ())
_OWN_FILES = re.compile(r"out|log|large|starts|result-\d+")
_MOST_RECORDS = 6


def eventually(find_flaws, what):
    try:
        wait_until(lambda: not find_flaws(), PATIENCE, what)
    except TimeoutError as error:
        raise AssertionError(f"{error}: {find_flaws()}") from None


def words_of(pid):
    return b" ".join(processes.command(pid)[1])


def is_job(pid):
    """And not its child."""
    return bool(re.match(rb"\S+job ", words_of(pid))) and len(processes.threads(pid)) > 1


class _Onlooker:
    """Reads a store that is mounted only inside the site."""

    def __init__(self, root):
        self._root, self.location = root, str(root)

    def list(self, folder):
        return sorted(path.name for path in (self._root / folder).glob("*"))

    def get(self, key, offset, into):
        try:
            with (self._root / key).open("rb") as file:
                file.seek(offset)
                return file.readinto(into)
        except FileNotFoundError:
            raise Missing(f"{key} is missing.") from None


class Rig:
    def __init__(self, kit, flaw=""):
        self._kit, self._env = kit, kit.driver_env | {FLAW: flaw}
        self._jobs, self._started, self._right = 0, [], {}
        self.shim, self.gpu, self.stage = None, False, 0

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            site = Site(self._kit.reprise, agent_config='heartbeat = "4s"', agent_env=self._env)
            self.site = stack.enter_context(site)
            self.hosts = [site.add_host(name) for name in "ab"]
            self.store, self.home = (
                stack.enter_context(contextlib.closing(Disk(folder, self.hosts)))
                for folder in (site.store, site.state / "work")
            )
            for host in self.hosts:
                stack.enter_context(contextlib.closing(GpuNode(host.pid, 1)))
                host.run(["mount", "-t", "tmpfs", "tmpfs", "/tmp"])
            self.host, self._control = self.hosts[0], site.state / "control"
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    @property
    def name(self):
        return f"job-{self._jobs}"

    @property
    def folder(self):
        return self.home.path / self.name

    def new_job(self, gpu=False):
        """With two checkpoints, so that the next one makes garbage."""
        if self.shim:
            self.finish()
        self.gpu, self.stage = gpu, 0
        if gpu not in self._right:
            self._right[gpu] = self._uninterrupted()
        self._new_folder()
        self.shim = self.start(self.host)
        for _ in range(2):
            self.advance()
            self.checkpoint()

    def start(self, host):
        self.host, err = host, self.site.logs / f"shim-{len(self._started)}"
        argv = ["sh", "-c", 'exec "$@" >>out', "sh", REPRISE, "run", "--name", self.name, "--"]
        with err.open("w") as stderr:
            process = self._popen([*argv, *self._command()], stderr=stderr)
        return Running(process, self.folder / "out", err, host)

    def move(self):
        self.shim = self.start(self.hosts[self.host is self.hosts[0]])
        return self.shim

    def ask(self):
        """For a checkpoint after which the job goes on."""
        return self._popen([REPRISE, "checkpoint", self.name], stdout=DEVNULL, stderr=DEVNULL)

    def checkpoint(self):
        assert self.ask().wait(PATIENCE) == 0, self.shim.said
        eventually(self.garbage, "retention")

    def advance(self):
        """The job is not frozen, and all that it has written is as if it was never disturbed."""
        self.stage += 1
        self.allow()
        self.shim.wait_for(f"stage {self.stage} ")
        self._check_files()
        assert (copies := self.copies()) == 1, f"{copies} copies run"

    def copies(self):
        return sum(map(is_job, self.processes()))

    def run_ahead(self, seconds):
        """Lets it take a stage, if it can. Only the stage after shows that it was taken once."""
        log = self.folder / "large"
        before = log.stat().st_size
        self.stage += 1
        self.allow()
        with contextlib.suppress(TimeoutError):
            wait_until(lambda: log.stat().st_size > before, seconds)

    def allow(self):
        self._control.touch()
        os.truncate(self._control, self.stage)

    def let_finish(self):
        self._control.unlink(missing_ok=True)

    def finish(self):
        self.let_finish()
        self.shim.expect(0)
        self.check_finished()

    def check_finished(self):
        self._check_files("done\n")
        self.shim = None
        self.await_rest()
        # What was undone stays until its user removes it, and the disk has few inodes.
        for folder in (self.folder, *self.home.path.glob(".reprise-undo-*")):
            shutil.rmtree(folder)
        for host in self.hosts:
            self.wipe(host, "tmp")

    def wipe(self, host, folder):
        for path in host.path(folder).iterdir():
            shutil.rmtree(path) if path.is_dir() else path.unlink()

    def restore(self):
        """On the other host, from the newest committed checkpoint and no other."""
        newest = self.sequences()[0]
        said = self.move().wait_to_say("continuing").said
        assert f"from checkpoint {newest}," in said, said

    def history(self, name=None):
        store = _Onlooker(self.store.path)
        key = RootKey.load(self.site.config / "site.key")
        return Catalog(store, key, _ALICE.uid).open(name or self.name)

    def record(self):
        def complain(text):
            raise AssertionError(text)

        return self.history().read(complain)

    def sequences(self):
        return [checkpoint.sequence for checkpoint in self.record().checkpoints]

    def processes(self):
        """All that the site's agents and our commands have started, parents first."""
        own = [host.agent.process for host in self.hosts] + self._started
        roots = [self.site.init_pid, *(process.pid for process in own if process.poll() is None)]
        trees = (root.tree() for root in map(Process.find, roots) if root)
        return [pid for tree in trees for pid in tree if pid != self.site.init_pid]

    def on(self, host):
        """Those of them that live on that host."""
        found = []
        for pid in self.processes():
            with contextlib.suppress(OSError):
                if os.path.samefile(f"/proc/{pid}/ns/uts", f"/proc/{host.pid}/ns/uts"):
                    found.append(pid)
        return found

    def await_rest(self):
        """With no job running, nothing is left but each agent and the worker it keeps loaded."""
        eventually(self._leftovers, "the hosts to come to rest")

    def garbage(self):
        """In the store: whatever no kept checkpoint of any job needs."""
        flaws = []
        for job in (self.store.path / str(_ALICE.uid)).glob("job-*"):
            history = self.history(job.name)
            needed = {"key", "heartbeat"}
            kept = history.read(flaws.append).checkpoints
            for checkpoint in kept:
                (part,) = load_manifest(history.folder, checkpoint.sequence).parts
                needed |= {f"packs/{pack.name}" for pack in part.packs}
                needed.add(manifest_path(checkpoint.sequence))
            files = {str(path.relative_to(job)) for path in job.rglob("*") if path.is_file()}
            needed |= {f"records/{n}" for n in records.numbers(history.folder)[:_MOST_RECORDS]}
            needed |= {name for name in files if _is_of_a_kept_stretch(name, kept)}
            needed |= set(filter(re.compile(r"runs/(archive|\d+)").fullmatch, files))
            flaws += [f"{job.name}/{name}" for name in sorted(files - needed)]
        return flaws

    def tidy(self):
        """Nothing of Reprise's may lie among the user's files.

        The other host's /tmp is swept only when the job comes back to it.
        """
        strays = [name for name in os.listdir(self.folder) if not _OWN_FILES.fullmatch(name)]
        strays += (p for p in self.host.path("/tmp").glob(".reprise*") if "-undo-" not in p.name)
        assert not strays, f"left among the user's files: {strays}"
        for host in self.hosts:
            log = host.agent.log.read_text()
            assert "Traceback" not in log, log[log.find("Traceback") :][:3000]

    def _leftovers(self):
        flaws = []
        for host in self.hosts:
            others = [words_of(pid) for pid in self.on(host) if pid != host.agent.process.pid]
            spare = [words for words in others if b"reprise_agent.worker" in words][:1]
            flaws += others if others != spare else []
            for pattern in ("runs/*", "criu/*/"):
                flaws += map(str, host.path("/run/reprise").glob(pattern))
        return flaws

    def _check_files(self, ending=""):
        lines = self._right[self.gpu][: self.stage]
        right, folder = "".join(lines), self.folder
        assert (out := (folder / "out").read_text()) == right + ending, (
            f"its output differs: {out!r}"
        )
        assert (folder / "starts").read_text() == "x", "it started again"
        assert (folder / "log").read_text() == right, "its log differs"
        with (folder / "large").open("rb") as large:
            large.seek(65 << 20)
            assert large.read().decode() == right, "its large file differs"
        for stage, line in enumerate(lines, start=1):
            assert (folder / f"result-{stage}").read_text() == line, f"result {stage} differs"

    def _uninterrupted(self):
        self._new_folder()
        os.truncate(self._control, MOST_STAGES)
        with self._popen(self._command(), stdout=PIPE) as job:
            lines = [job.stdout.readline() for _ in range(MOST_STAGES)]
            self.let_finish()
            assert job.stdout.read() == "done\n"
        shutil.rmtree(self.folder)
        return lines

    def _new_folder(self):
        self._jobs += 1
        self.allow()
        self.folder.mkdir()
        os.chown(self.folder, _ALICE.uid, _ALICE.gid)
        self.home.sync()

    @property
    def scratch(self):
        return f"/tmp/{self.name}.scratch"

    def _command(self):
        return [self._kit.job(self.gpu), self._control, self.scratch]

    def _popen(self, argv, **options):
        env = self._kit.driver_env | {"CUDA_VISIBLE_DEVICES": "0"} if self.gpu else {}
        folder = self.home.folder / self.name
        self._started.append(self.host.popen(argv, user="alice", cwd=folder, env=env, **options))
        return self._started[-1]


def _is_of_a_kept_stretch(name, kept):
    """Or of what was undone, which stays until its user removes it."""
    if found := re.fullmatch(r"(undo|files)/([0-9]{8})-[0-9a-f.-]+", name):
        return bool(kept) and int(found[2]) >= kept[-1].sequence
    return name.startswith(("files/undone/", "undo/undone-"))

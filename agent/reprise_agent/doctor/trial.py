"""Stopping and continuing a job with the installed `reprise`, just as a user would.

Root may do all that CRIU asks for, so what passes as root says little of anybody else's job.
"""

import contextlib
import json
import os
import pwd
import secrets
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from reprise_agent.criu.install.prefix import closed_to_others
from reprise_agent.criu.program import SEARCH_PATH, Criu
from reprise_agent.doctor import trial_job
from reprise_agent.image.keys import RootKey
from reprise_agent.linux.credentials import User
from reprise_agent.store.background import Background
from reprise_core.settings import Settings
from reprise_proto.errors import EXIT_STOPPED, Cause, RepriseError

_STEP_SECONDS = 300
_NOBODY = 65534
_OF_ANOTHER_JOB = ("SLURM_", "REPRISE_", "_REPRISE_")


@dataclass(frozen=True)
class Account:
    name: str
    user: User
    home: str

    @property
    def is_own(self) -> bool:
        return self.user.uid == os.geteuid()

    @classmethod
    def own(cls) -> "Account":
        name = "you" if os.geteuid() else "root"
        return cls(name, User.current(), os.path.expanduser("~"))

    @classmethod
    def ordinary(cls, named: str | None) -> "Account":
        """For root: the one that is named, else whoever used sudo, else nobody."""
        if os.geteuid() != 0:
            if named:
                raise RepriseError("only root can use --as-user.", cause=Cause.PERMISSION_DENIED)
            return cls.own()
        sudoer = os.environ.get("SUDO_USER", "root")
        try:
            entry = pwd.getpwnam(named or ("nobody" if sudoer == "root" else sudoer))
        except KeyError:
            if named:
                unknown = f"--as-user names {named!r}, and this node knows no such user."
                raise RepriseError(unknown, cause=Cause.INVALID_ARGUMENT) from None
            return cls(f"user {_NOBODY}", User(_NOBODY, _NOBODY, ()), "/nonexistent")
        groups = tuple(os.getgrouplist(entry.pw_name, entry.pw_gid))
        user = User(entry.pw_uid, entry.pw_gid, groups)
        return cls(f"user {entry.pw_name}", user, entry.pw_dir)


def closed_to_users(criu: Criu) -> Path | None:
    """What keeps other users from running this installation."""
    programs = (_reprise(), sys.executable, trial_job.__file__, criu.command[0])
    folders = (Path(program).resolve().parent for program in programs)
    return next(filter(None, map(closed_to_others, folders)), None)


def try_job(settings: Settings, account: Account) -> str:
    """Through the agent and into the store that the settings name. Returns what was proved."""
    with_pool = settings.site is not None or os.geteuid() == 0
    with tempfile.TemporaryDirectory(prefix="reprise-trial-", dir="/tmp") as folder:
        os.chown(folder, account.user.uid, -1)
        places = [folder, account.home, *filter(os.path.isabs, [settings.store or ""])]
        _Trial(settings, account, folder).stop_and_continue(
            "pool" if with_pool else "alone", places
        )
    held = "a spawn pool and an open deleted file" if with_pool else "an open deleted file"
    return f"a job with {held} was stopped and continued as {account.name}"


def try_job_apart(settings: Settings, account: Account) -> str:
    """With an agent, a key and a store that are made for the trial and go with it."""
    with (
        tempfile.TemporaryDirectory(prefix="reprise-trial-", dir="/tmp") as name,
        contextlib.ExitStack() as stack,
    ):
        folder = Path(name)
        folder.chmod(0o755)
        (store := folder / "store").mkdir()
        store.chmod(0o1777)
        apart = Settings(store=str(store), prefix=settings.prefix, key=folder / "site.key")
        if not account.is_own:
            apart = apart.replace(site=stack.enter_context(_site(apart, folder)))
        return try_job(apart, account)


@contextlib.contextmanager
def _site(settings: Settings, folder: Path) -> Iterator[Path]:
    """Gives the configuration of a site agent that runs meanwhile."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        keys = {"http-port": unused.getsockname()[1], "runtime-dir": "run", "audit-log": "audit"}
    keys |= {"prefix": str(settings.prefix)} if settings.prefix else {}
    lines = (f"{key} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in keys.items())
    (config := folder / "reprise.toml").write_text("".join(lines))
    config.chmod(0o644)
    RootKey.create(settings.key_file)
    with running_agent(config, folder / "run", folder / "agent.log"):
        yield config


@contextlib.contextmanager
def running_agent(
    config: Path, runtime_dir: Path, log: Path, env: Mapping[str, str] | None = None
) -> Iterator[None]:
    """A site agent, from when it takes calls."""
    command = [str(_reprise()), "agent", f"--config={config}"]
    with open(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as out:
        agent = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=out, stderr=out, env=env)
    try:
        deadline = time.monotonic() + _STEP_SECONDS
        while not (runtime_dir / "door").exists():
            if agent.poll() is not None or time.monotonic() > deadline:
                raise RepriseError(f"an agent did not start:\n{log.read_text().strip()}")
            time.sleep(0.05)
        yield
    finally:
        agent.kill()
        agent.wait()


class _Trial:
    def __init__(self, settings: Settings, account: Account, folder: str) -> None:
        self._account = account
        self._name = f"doctor-{secrets.token_hex(4)}"
        self._options: dict[str, Any] = {"cwd": folder, "text": True, "errors": "replace"}
        variables = {k: v for k, v in os.environ.items() if not k.startswith(_OF_ANOTHER_JOB)}
        if not account.is_own:
            user, home = account.user, account.home if os.path.isdir(account.home) else folder
            self._options |= {"user": user.uid, "group": user.gid, "extra_groups": user.groups}
            variables = {"PATH": SEARCH_PATH, "HOME": home, "LANG": "C.UTF-8"}
        given = {
            "CONFIG": settings.site,
            "STORE": settings.store,
            "KEY": settings.key,
            "PREFIX": settings.prefix,
            "LD_LIBRARY_PATH": os.environ.get("REPRISE_LD_LIBRARY_PATH"),
        }
        variables |= {f"REPRISE_{key}": str(value) for key, value in given.items() if value}
        self._options["env"] = variables

    def stop_and_continue(self, kind: str, places: list[str]) -> None:
        job = [sys.executable, "-I", trial_job.__file__, self._name, kind, *places]
        # The user's other files in /tmp are none of the trial's business.
        run = ["run", f"--name={self._name}", "--no-fresh", "--exclude=/tmp", "--", *job]
        with self._started(run) as first:
            try:
                assert first.stdout
                if not (reading := Background(first.stdout.readline)).wait(_STEP_SECONDS):
                    raise self._failure("start", f"it printed nothing in {_STEP_SECONDS} s.")
                if not (began := reading.result()):
                    raise self._failure("start", self._finish(first, "start")[1])
                self._call("be checkpointed", "checkpoint", self._name, "--stop")
                self._finish(first, "be stopped", EXIT_STOPPED)
                if self._call("be continued", *run) != began.replace("began", "continued"):
                    raise self._failure("be continued", "it started again, or lost what it held.")
            finally:
                with contextlib.suppress(RepriseError, ValueError):  # Its pipes may be closed.
                    self._finish(first, "end")
                with contextlib.suppress(RepriseError):  # It may never have reached the store.
                    self._call("be removed", "rm", self._name)
                for semaphore in Path("/dev/shm").glob(f"sem.{self._name}-*"):
                    semaphore.unlink(missing_ok=True)

    def _call(self, step: str, *words: str) -> str:
        with self._started(list(words)) as process:
            return self._finish(process, step)[0]

    @contextlib.contextmanager
    def _started(self, words: list[str]) -> Iterator["subprocess.Popen[str]"]:
        pipes: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        try:
            process = subprocess.Popen([_reprise(), *words], **pipes, **self._options)
        except OSError as error:
            raise self._failure("start", f"cannot run {_reprise()}: {error.strerror}.") from None
        try:
            yield process
        finally:
            process.kill()

    def _finish(self, process: "subprocess.Popen[str]", step: str, status: int = 0) -> list[str]:
        try:
            printed, said = process.communicate(timeout=_STEP_SECONDS)
        except subprocess.TimeoutExpired:
            raise self._failure(step, f"it hung for {_STEP_SECONDS} s.") from None
        if process.returncode != status:
            raise self._failure(step, said or f"it exited with {process.returncode}.")
        return [printed, said]

    def _failure(self, step: str, said: str) -> RepriseError:
        other = "" if self._account.is_own else "To try another user, name one with --as-user."
        why = said.strip().removeprefix("reprise: ")
        return RepriseError(f"a job run as {self._account.name} could not {step}:\n{why}", other)


def _reprise() -> Path:
    own = Path(sys.argv[0]).absolute().with_name("reprise")
    return own if own.exists() else Path(sysconfig.get_path("scripts"), "reprise")

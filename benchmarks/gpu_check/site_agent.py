"""A site agent of the check's own, and the machine as an ordinary user of it sees it."""

import contextlib
import copy
import os
import pwd

from outcomes import CannotRun, Failed

from reprise_agent.doctor.trial import running_agent


@contextlib.contextmanager
def ordinary_user(machine):
    if os.geteuid():
        raise CannotRun("A site agent needs root.")
    folder, account = machine.work / "site", pwd.getpwnam("nobody")
    machine.work.chmod(0o755)
    folder.mkdir()
    config, sockets = folder / "reprise.toml", folder / "run"
    user = copy.copy(machine)
    user.store, user.runtime_dir = folder / "store", sockets
    user.identity = {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": []}
    user.env = machine.env | {"REPRISE_STORE": str(user.store), "HOME": str(folder / "home")}
    user.flags = [f"--config={config}"]
    user.make_folder(folder / "home")
    try:
        user.run(machine.python, "-c", "import torch")
    except (Failed, OSError):
        raise CannotRun(f"The user nobody cannot use {machine.python} and its PyTorch.") from None
    keys = {"runtime-dir": sockets, "store": user.store, "prefix": machine.work / "criu"}
    config.write_text("".join(f'{key} = "{path}"\n' for key, path in keys.items()))
    machine.run(machine.reprise, "agent", "init", *user.flags, f"--store={user.store}")
    with running_agent(config, sockets, machine.logs / "agent.log", machine.env):
        yield user

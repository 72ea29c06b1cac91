"""One virtual machine under QEMU's software emulation. Commands enter by QEMU's guest agent."""

import base64
import contextlib
import fcntl
import json
import secrets
import socket
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from testbed.host import SYSTEM_PATH, Host
from testbed.waiting import wait_until

PATIENCE = 1200
"""An emulated processor is ten to thirty times slower than a real one."""

_REPLY_SECONDS = 20
_DELIMITER = b"\xff"
_LONGEST_FILE = 1 << 20

T = TypeVar("T")


def wait_for(condition: Callable[[], T | None], what: str) -> T:
    """Asks seldom, since asking takes a guest's one processor from what is awaited."""
    return wait_until(condition, PATIENCE, what, longest_pause=3)


class _Refused(OSError):
    pass


@dataclass(frozen=True)
class Hardware:
    cpu: str = "Haswell-noTSX"
    """As QEMU's -cpu takes it. None gets ERMS, which QEMU emulates a byte at a time."""
    kernel: str = "stable"
    cores: int = 1
    megabytes: int = 3072


@dataclass
class Guest:
    name: str
    number: int
    host: Host
    """Where QEMU runs. Its network must have the bridge `switch`."""
    folder: Path
    images: Sequence[Path]
    """What its disks hold at first. They are only read, and its kernels lie beside them."""
    hardware: Hardware
    _qemu: "subprocess.Popen[str] | None" = None

    @property
    def is_on(self) -> bool:
        return bool(self._qemu and self._qemu.poll() is None)

    @property
    def disks(self) -> list[Path]:
        return [self._file(f"{number}.qcow2") for number in range(len(self.images))]

    def power_on(self) -> None:
        """With the disks that it had before."""
        hardware = self.hardware
        if not self.disks[0].exists():
            for image, disk in zip(self.images, self.disks, strict=True):
                kind = "-Fqcow2" if image.suffix == ".qcow2" else "-Fraw"
                self.host.run(["qemu-img", "create", "-qf", "qcow2", kind, "-b", image, disk])
            tap = f"tuntap add {self.name} mode tap\nlink set {self.name} master switch up\n"
            self.host.run(["ip", "-batch", "-"], input=tap)
        boot = "root=/dev/vda rw console=ttyS0 quiet mitigations=off tsc=reliable no_timer_check"
        # What the guest has flushed is then safe from a power cut, without waiting for our disk.
        drives = [f"file={path},if=virtio,cache=unsafe" for path in self.disks]
        command: list[str | Path] = [
            *("qemu-system-x86_64", "-accel", "tcg", "-nodefaults", "-display", "none"),
            *(
                "-cpu",
                f"{hardware.cpu},-erms",
                "-smp",
                str(hardware.cores),
                "-m",
                str(hardware.megabytes),
            ),
            *("-kernel", self.images[0].with_name(f"vmlinuz-{hardware.kernel}")),
            *("-initrd", self.images[0].with_name(f"initrd.img-{hardware.kernel}")),
            *("-append", f"{boot} systemd.hostname={self.name}"),
            *(word for drive in drives for word in ("-drive", drive)),
            *("-netdev", f"tap,id=net,ifname={self.name},script=no,downscript=no"),
            *("-device", f"virtio-net-pci,netdev=net,romfile=,mac=52:54:00:00:00:{self.number}"),
            *("-chardev", f"socket,id=agent,path={self._file('agent')},server=on,wait=off"),
            *("-device", "virtio-serial-pci", "-device", "virtio-rng-pci"),
            *("-device", "virtserialport,chardev=agent,name=org.qemu.guest_agent.0"),
            *("-serial", "stdio"),
        ]
        with self._file("console").open("a") as console:
            self._qemu = self.host.popen(command, stdout=console, stderr=console)

    def cut_power(self) -> None:
        assert self._qemu
        self._qemu.kill()
        self._qemu.wait()

    def shut_down(self) -> None:
        assert self._qemu
        self.run("systemd-run --on-active=1 systemctl poweroff")
        self._qemu.wait(PATIENCE)

    def wait_until_up(self, unlike: str = "") -> None:
        """Until systemd has started everything, in another boot than that of this id."""

        def booted() -> bool:
            if self._qemu and not self.is_on:
                raise RuntimeError(f"{self.name} is off:\n{self._file('console').read_text()}")
            with contextlib.suppress(OSError):
                return self.boot_id() not in ("", unlike)
            return False

        wait_for(booted, f"{self.name} to boot")
        self.run("systemctl is-system-running --wait || { systemctl --failed >&2; false; }")

    def boot_id(self) -> str:
        return self.read("/proc/sys/kernel/random/boot_id")

    def read(self, path: str) -> str:
        """Starts no process there, so it is cheap enough to repeat. Empty if there is no file."""
        try:
            handle = {"handle": self._ask("guest-file-open", {"path": path})}
        except _Refused:
            return ""
        told = self._ask("guest-file-read", handle | {"count": _LONGEST_FILE})
        self._ask("guest-file-close", handle)
        return base64.b64decode(told["buf-b64"]).decode(errors="replace")

    def run(
        self,
        script: str,
        user: str = "root",
        *,
        input: str = "",
        check: bool = True,
        timeout: float = PATIENCE,
    ) -> "subprocess.CompletedProcess[str]":
        """Runs bash in the user's home. What it leaves running must not hold its output open."""
        home = "/root" if user == "root" else f"/home/{user}"
        words = [f"--reuid={user}", f"--regid={user}", "--init-groups", "env", "-i", f"-C{home}"]
        words += [f"PATH={SYSTEM_PATH}", f"HOME={home}", f"USER={user}", "LANG=C.UTF-8"]
        order = {
            "path": "/usr/bin/setpriv",
            "arg": [*words, "bash", "-ec", script],
            "input-data": base64.b64encode(input.encode() or b"\n").decode(),
            "capture-output": True,
        }
        started = self._ask("guest-exec", order)

        def ending() -> Any:
            return (told := self._ask("guest-exec-status", started))["exited"] and told

        ended = wait_until(ending, timeout, f"{script!r} on {self.name}", longest_pause=1)
        out, err = (
            base64.b64decode(ended.get(stream, "")).decode(errors="replace")
            for stream in ("out-data", "err-data")
        )
        status = ended["exitcode"] if "exitcode" in ended else -ended["signal"]
        if check and status:
            error = subprocess.CalledProcessError(status, script, out, err)
            error.add_note(f"On {self.name}:\n{out}{err}")
            raise error
        return subprocess.CompletedProcess(script, status, out, err)

    def _ask(self, command: str, arguments: object) -> Any:
        """The agent has one line, which may still carry answers to callers that gave up."""
        with self._file("lock").open("w") as lock, socket.socket(socket.AF_UNIX) as line:
            fcntl.flock(lock, fcntl.LOCK_EX)
            line.settimeout(_REPLY_SECONDS)
            line.connect(str(self._file("agent")))
            mark, answers = secrets.randbits(48), line.makefile("rb")
            line.sendall(_DELIMITER + _message("guest-sync-delimited", {"id": mark}))
            any(b"%d" % mark in answer for answer in answers)
            line.settimeout(PATIENCE)
            line.sendall(_message(command, arguments))
            answer = json.loads(answers.readline() or "{}")
        if "return" not in answer:
            failure = _Refused if answer else ConnectionError
            raise failure(f"{self.name} did not carry out {command}: {answer}")
        return answer["return"]

    def _file(self, kind: str) -> Path:
        return self.folder / f"{self.name}.{kind}"


def _message(command: str, arguments: object) -> bytes:
    return json.dumps({"execute": command, "arguments": arguments}).encode() + b"\n"

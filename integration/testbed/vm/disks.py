"""Building the guests' disks. Programs run on them at this machine's speed, with its network."""

import fcntl
import hashlib
import os
import re
import shlex
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from testbed.host import SYSTEM_PATH

CHECKOUT = Path(__file__).parents[3]
KERNELS = ("stable", "backports")
WORKLOADS = "/opt/workloads"
"""In a guest: a virtual environment with PyTorch."""

_SUITE = "bookworm"
"""Its kernel is older than 6.10, as those of most clusters are. That of its backports is newer."""
_PACKAGES = """
    linux-image-amd64 apparmor systemd systemd-sysv udev dbus libpam-systemd kmod iproute2 procps
    qemu-guest-agent nfs-kernel-server quota slurmctld slurmd slurm-client munge
    ca-certificates python3 python3-venv make gcc libc6-dev
"""
_CONFIGURATION = Path(__file__).with_name("root")
_NOT_INSTALLED = re.compile(r"tests/|benchmarks/|integration/testbed/|.*\.md$")
_LENT_FILES = ("/etc/resolv.conf", "/etc/hosts", "/etc/ssl/certs", "/etc/pip.conf")
_LENT_VARIABLES = re.compile(r"PIP_.*|UV_.*|SSL_CERT_.*|(?i:.*_proxy)")

_ADD_KERNELS = f"""
ln -s $(cd /boot; echo vmlinuz-*) /boot/stable
apt-get update -qq
apt-get install -qq --no-install-recommends --target-release {_SUITE}-backports linux-image-amd64
ln -s $(cd /boot; ls -v vmlinuz-* | tail -n 1) /boot/backports
apt-get clean
"""

# CRIU does not work in a chroot.
_ENTER = """
mount --rbind /dev dev
mount --rbind /sys sys
mount -t proc proc proc
mount -t tmpfs -o mode=755 tmpfs run
pivot_root . mnt
umount --lazy /mnt
cd /
umask 022
"""


def build_site(folder: Path) -> str:
    """Makes `site.img`, with the source as it is now. Returns what identifies it."""
    steps = manual_steps()
    installed = [path for path in _source() if not _NOT_INSTALLED.match(str(path))]
    files = [*installed, *_source(_CONFIGURATION)]
    inputs: list[str | Path] = [_build_debian(folder), *steps, *files]
    with building(folder / "site.img", *inputs) as disk:
        if disk:
            _run("cp", "--sparse=always", folder / "debian.img", disk)
            with _mounted(disk) as root:
                _configure(root, folder)
                _copy_source(root / "root/reprise")
                _run_on(root, f"cd /root/reprise\n{steps[0]}", folder)
    return _digest(inputs)


def build_workstation(folder: Path) -> None:
    """Makes `workstation.img`, on which the README's test command has installed what it needs."""
    disk, debian = folder / "workstation.img", _build_debian(folder)
    with building(folder / "workstation-base", debian) as marker:
        if marker:
            _run("cp", "--sparse=always", folder / "debian.img", disk)
            marker.touch()
    with _mounted(disk) as root:
        _copy_source(root / "root/reprise")
        _run_on(root, "make --directory=/root/reprise test-tools", folder)


def manual_steps() -> list[str]:
    """The blocks of commands with which the manual installs a site."""
    section = (CHECKOUT / "docs/install.md").read_text().partition("\n## Installing a site\n")[2]
    return re.findall(r"^```sh\n(.*?)^```", section.partition("\n#")[0], re.M | re.S)


def _build_debian(folder: Path) -> str:
    """Returns what identifies it."""
    folder.mkdir(parents=True, exist_ok=True)
    workloads = CHECKOUT / "tests/workloads.txt"
    inputs = (_SUITE, _PACKAGES, _ADD_KERNELS, workloads)
    with building(folder / "debian.img", *inputs) as disk:
        if disk:
            _run("mke2fs", "-q", "-t", "ext4", "-E", "lazy_itable_init=0", disk, "24G")
            with _mounted(disk) as root:
                _bootstrap(root)
                packages = shlex.join(workloads.read_text().split())
                pip = f"python3 -m venv {WORKLOADS}; {WORKLOADS}/bin/pip install -q {packages}"
                _run_on(root, _ADD_KERNELS + pip, folder)
                for kernel in KERNELS:
                    version = os.readlink(root / "boot" / kernel).removeprefix("vmlinuz-")
                    for part in ("vmlinuz", "initrd.img"):
                        _run("cp", root / f"boot/{part}-{version}", folder / f"{part}-{kernel}")
    return _digest(inputs)


def _bootstrap(root: Path) -> None:
    targets = ("apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)")
    mirror = next(uri for uri in _output(*targets).split() if uri.rstrip("/").endswith("/debian"))
    access = re.findall(r"^Acquire::(?:Check-|https?::).*", _output("apt-config", "dump"), re.M)
    # An emulated processor takes half a minute to unpack the drivers of every machine.
    few_drivers = """
        cd "$1"; mkdir -p etc/initramfs-tools/conf.d usr/share/initramfs-tools/modules.d
        echo MODULES=list >etc/initramfs-tools/conf.d/guest
        printf '%s\\n' virtio_pci virtio_blk ext4 >usr/share/initramfs-tools/modules.d/guest
    """
    _run(
        *("mmdebstrap", "--quiet", "--variant=minbase", "--skip=check/empty"),
        *(f"--aptopt={line}" for line in access),
        *("--dpkgopt=force-unsafe-io", f"--include={','.join(_PACKAGES.split())}"),
        f"--essential-hook={few_drivers}",
        *(_SUITE, str(root), *(f"deb {mirror} {_SUITE}{part} main" for part in ("", "-backports"))),
    )
    (root / "usr/sbin/policy-rc.d").write_text("#!/bin/sh\nexit 101\n")
    (root / "usr/sbin/policy-rc.d").chmod(0o755)


def _configure(root: Path, folder: Path) -> None:
    _run("cp", "--recursive", f"{_CONFIGURATION}/.", root)
    _run_on(root, (_CONFIGURATION / "root/configure.sh").read_text(), folder)


def _source(below: Path = CHECKOUT) -> list[Path]:
    listing = ("ls-files", "-z", "--cached", "--others", "--exclude-standard", below)
    names = _output("git", "-c", "safe.directory=*", "-C", CHECKOUT, *listing).split("\0")
    return sorted(Path(name) for name in names if (CHECKOUT / name).is_file())


def _copy_source(target: Path) -> None:
    """Replaces the source there, and leaves what has been built from it."""
    listing = target / ".source"
    for name in listing.read_text().split("\0") if listing.exists() else ():
        (target / name).unlink(missing_ok=True)
    target.mkdir(exist_ok=True)
    listing.write_text("\0".join(map(str, source := _source())))
    subprocess.run(["cp", "-p", "--parents", *source, target], cwd=CHECKOUT, check=True)


def _run_on(root: Path, script: str, folder: Path) -> None:
    """Lends it this machine's way to the packages, and a cache in `folder`."""
    (folder / "cache").mkdir(exist_ok=True)
    wheels = filter(os.path.isabs, os.environ.get("PIP_FIND_LINKS", "").split())
    lent = {name: Path(name) for name in (*_LENT_FILES, *wheels) if os.path.exists(name)}
    lines = []
    for name, source in (lent | {"/root/.cache": folder / "cache"}).items():
        target = root / name.lstrip("/")
        target.mkdir(parents=True, exist_ok=True) if source.is_dir() else target.touch()
        lines.append(shlex.join(["mount", "--bind", str(source), str(target)]))
    variables = {k: v for k, v in os.environ.items() if _LENT_VARIABLES.fullmatch(k)}
    subprocess.run(
        [
            *("unshare", "--mount", "--pid", "--fork", "--kill-child", "sh", "-ec"),
            "\n".join([*lines, _ENTER, f"exec sh -ec {shlex.quote(script)}"]),
        ],
        cwd=root,
        env=variables | {"PATH": SYSTEM_PATH, "HOME": "/root", "DEBIAN_FRONTEND": "noninteractive"},
        stdin=subprocess.DEVNULL,
        check=True,
    )


@contextmanager
def building(made: Path, *inputs: str | Path) -> Iterator[Path | None]:
    """Gives a draft to fill, or None if `made` is up to date. Running guests keep the old one."""
    draft, digest = made.with_suffix(".draft"), _digest(inputs)
    with made.with_suffix(".inputs").open("a+") as record:
        fcntl.flock(record, fcntl.LOCK_EX)
        record.seek(0)
        if made.exists() and record.read() == digest:
            yield None
            return
        record.truncate(0)
        draft.unlink(missing_ok=True)
        yield draft
        draft.replace(made)
        record.write(digest)


def _digest(inputs: Sequence[str | Path]) -> str:
    contents = [(x, (CHECKOUT / x).read_bytes()) if isinstance(x, Path) else x for x in inputs]
    return hashlib.sha256(repr(contents).replace(str(CHECKOUT), "").encode()).hexdigest()


@contextmanager
def _mounted(disk: Path) -> Iterator[Path]:
    root = Path(tempfile.mkdtemp(prefix="reprise-disk-"))
    _run("mount", "-o", "loop,nobarrier", disk, root)
    try:
        yield root
    finally:
        _run("umount", "--recursive", root)
        root.rmdir()


def _run(*argv: str | Path) -> None:
    subprocess.run(argv, stdin=subprocess.DEVNULL, umask=0o022, check=True)


def _output(*argv: str | Path) -> str:
    return subprocess.run(argv, stdout=subprocess.PIPE, text=True, check=True).stdout

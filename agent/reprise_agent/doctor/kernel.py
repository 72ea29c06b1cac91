"""Checks of the kernel and its drivers. They only read /proc and /sys."""

import re

from reprise_agent.criu.install.version import format_version, parse_version
from reprise_agent.doctor.node import CheckedNode, Finding

_OLDEST_KERNEL = (5, 13)
_DRIVER_TO_CHECKPOINT = 570
_DRIVER_TO_MOVE = 580

# The sysctl, the value that forbids user namespaces, and one that allows them.
_USER_NAMESPACE_SWITCHES = (
    ("user.max_user_namespaces", "0", "15000"),
    ("kernel.unprivileged_userns_clone", "0", "1"),
    ("kernel.apparmor_restrict_unprivileged_userns", "1", "0"),
)


def version(node: CheckedNode) -> Finding:
    release = node.sysctl("kernel.osrelease") or "of unknown version"
    if parse_version(release) >= _OLDEST_KERNEL:
        return Finding("ok", f"Linux {release}")
    # Only a warning: enterprise kernels carry newer features than their numbers say.
    return Finding(
        "warn",
        f"Linux {release} may lack CAP_CHECKPOINT_RESTORE, and the rseq support that glibc needs",
        f"Use Linux {format_version(_OLDEST_KERNEL)} or later, or try a job with `reprise drill`.",
    )


def checkpoint_restore(node: CheckedNode) -> Finding:
    if node.has("proc/sys/kernel/ns_last_pid"):
        return Finding("ok", "built into the kernel")
    return Finding("fail", "not in this kernel", "Boot a kernel with CONFIG_CHECKPOINT_RESTORE=y.")


def time_namespaces(node: CheckedNode) -> Finding:
    if node.has("proc/self/ns/time"):
        return Finding("ok", "available")
    return Finding(
        "warn",
        "not in this kernel, so a restored job's monotonic clock jumps",
        "Boot a kernel with CONFIG_TIME_NS=y.",
    )


def user_namespaces(node: CheckedNode) -> Finding:
    obstacles = [
        (f"restricted by {name}={forbids}", f"run `sysctl {name}={allows}`")
        for name, forbids, allows in _USER_NAMESPACE_SWITCHES
        if node.sysctl(name) == forbids
    ]
    if not node.has("proc/self/ns/user"):
        obstacles = [("not in this kernel", "boot a kernel with CONFIG_USER_NS=y")]
    if not obstacles:
        return Finding("ok", "available")
    found, cure = obstacles[0]
    if node.rootless:
        return Finding("fail", found, f"Ask root to start a site agent, or to {cure}.")
    return Finding("ok", f"{found}; only rootless use needs them")


def yama(node: CheckedNode) -> Finding:
    scope = node.sysctl("kernel.yama.ptrace_scope")
    if scope == "3":
        return Finding(
            "fail",
            "ptrace_scope is 3, which forbids even root to freeze a process",
            "Set kernel.yama.ptrace_scope to 2 or less in /etc/sysctl.d, and reboot.",
        )
    return Finding("ok", "not in use" if scope is None else f"ptrace_scope is {scope}")


def io_uring(node: CheckedNode) -> Finding:
    if node.sysctl("kernel.io_uring_disabled") == "2":
        return Finding("ok", "switched off")
    if node.settings.io_uring:
        return Finding(
            "warn",
            "allowed in jobs, and a job that uses it cannot be checkpointed",
            "Unset io-uring, so that programs fall back to ordinary calls.",
        )
    if node.rootless:
        return Finding(
            "warn",
            "cannot be denied to rootless jobs, and one that uses it cannot be checkpointed",
            "Ask root to start a site agent, or to run `sysctl kernel.io_uring_disabled=2`.",
        )
    return Finding("ok", "denied to jobs, since CRIU cannot save it")


def cgroups(node: CheckedNode) -> Finding:
    mounts = (node.read("proc/self/mounts") or "").splitlines()
    kinds = {fields[2] for fields in map(str.split, mounts) if len(fields) > 2}
    match "cgroup" in kinds, "cgroup2" in kinds:
        case True, True:
            return Finding("ok", "hybrid (v1 and v2)")
        case True, False:
            return Finding("ok", "v1")
        case False, True:
            return Finding("ok", "v2")
    return Finding(
        "warn",
        "not mounted, so a restored job cannot join its scheduler's cgroups",
        "Run `mount -t cgroup2 none /sys/fs/cgroup`.",
    )


def selinux(node: CheckedNode) -> Finding:
    enforce = node.read("sys/fs/selinux/enforce")
    if enforce == "1":
        return Finding(
            "warn",
            "enforcing; its policy may stop CRIU",
            "If `reprise drill` fails, look for denials with `ausearch -m avc -ts recent`.",
        )
    return Finding("ok", "not in use" if enforce is None else "permissive")


def gpu_driver(node: CheckedNode) -> Finding:
    text = node.read("proc/driver/nvidia/version")
    if text is None:
        return Finding("ok", "no NVIDIA driver")
    number = re.search(r"([0-9]{3,})\.[0-9.]+", text.partition("\n")[0])
    cure = f"Install driver {_DRIVER_TO_MOVE} or later."
    if number is None:
        return Finding("warn", "an NVIDIA driver of unknown version", cure)
    found, branch = f"NVIDIA {number[0]}", int(number[1])
    if branch < _DRIVER_TO_CHECKPOINT:
        return Finding("fail", f"{found}; GPU jobs need {_DRIVER_TO_CHECKPOINT} or later", cure)
    if branch < _DRIVER_TO_MOVE:
        return Finding("warn", f"{found}; a job can continue only on the GPUs that it left", cure)
    return Finding("ok", found)

"""The system calls that Python lacks, or wraps in a way that does not suit."""

import ctypes
import errno
import fcntl
import os
import platform
import socket
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

_libc = ctypes.CDLL(None, use_errno=True)

_SETGROUPS = {"x86_64": 116, "aarch64": 159, "ppc64le": 81}
_PIDFD_OPEN, _PIDFD_GETFD = 434, 438
_MEMFD_CLOEXEC = 1
_QUOTACTL_FD, _GET_USER_QUOTA = 443, 0x800007 << 8
_CAPABILITY_VERSION = 0x20080522
_FSOPEN, _FSCONFIG, _FSMOUNT = 430, 431, 432
_SET_FLAG, _CREATE, _RECONFIGURE = 0, 6, 7
_CLONE_FS = 0x200
_SO_PEERGROUPS = 59
_MOST_GROUPS = 65536
_NAMESPACES = {"mnt": 0x20000, "uts": 0x4000000, "ipc": 0x8000000, "net": 0x40000000}
_BIND, _RECURSIVE, _SLAVE = 0x1000, 0x4000, 0x80000
_REMOUNT, _PRIVATE = 0x20, 0x40000
_SET_FLAGS, _UP = 0x8914, 1
_SET_TUN, _BARE_TAP = 0x400454CA, 0x1002
_ADD_PORT, _REMOVE_PORT = 0x89A2, 0x89A3
_MMAP_THRESHOLD = -3
_OPEN_TREE, _MOVE_MOUNT, HERE = 428, 429, -100
_WHOLE_CLONE, _BY_DESCRIPTORS, _LAZILY = 0x8001, 0x44, 2
_PUNCH_HOLE = 3
_SEMAPHORE_PID = 11
_MESSAGE_QUEUES = 0x19800202
_PR_SET_NAME = 15
_VECTOR, _ONE = struct.Struct("NN"), ctypes.c_size_t(1)
_PTRACE_SEIZE, _PTRACE_INTERRUPT = 0x4206, 0x4207
_KCMP = {"x86_64": 312, "aarch64": 272, "ppc64le": 354}
_KCMP_EPOLL_MEMBER = 7
_STATX = {"x86_64": 332, "aarch64": 291, "ppc64le": 383}
_FORCE_SYNC, _NO_FOLLOW, _EMPTY_PATH, _BASIC_STATS = 0x2000, 0x100, 0x1000, 0x7FF
KCMP_DESCRIPTORS, KCMP_FOLDERS = 2, 3


def sync_file_system(fd: int) -> None:
    _checked(_libc.syncfs(fd))


def revalidate(folder: int, path: bytes = b"") -> None:
    """Renews what a network file system has cached of it. Its errors are left to the next call."""
    flags, status = _FORCE_SYNC | _NO_FOLLOW | _EMPTY_PATH, ctypes.create_string_buffer(256)
    _libc.syscall(_STATX[platform.machine()], folder, path, flags, _BASIC_STATS, status)


def punch_hole(fd: int, offset: int, size: int) -> None:
    _checked(_libc.fallocate(fd, _PUNCH_HOLE, ctypes.c_int64(offset), ctypes.c_int64(size)))


def lend_to_pipe(pipe: int, address: int, size: int) -> int:
    """A write that copies nothing: the reader gets the pages as they are when it reads."""
    vector = (ctypes.c_size_t * 2)(address, size)
    while True:
        with suppress(InterruptedError):
            return _checked(_libc.vmsplice(pipe, vector, ctypes.c_size_t(1), 0))


def write_memory(pid: int, address: int, source: int, size: int) -> None:
    """From this process's `source`. Pages that it makes count against the other's cgroup."""
    local, remote = _VECTOR.pack(source, size), _VECTOR.pack(address, size)
    if _checked(_libc.process_vm_writev(pid, local, _ONE, remote, _ONE, None)) != size:
        raise OSError(errno.EFAULT, os.strerror(errno.EFAULT))


def name_thread(name: str) -> None:
    _checked(_libc.prctl(_PR_SET_NAME, name.encode(), 0, 0, 0))


def seize_and_interrupt(thread: int) -> None:
    """It stops soon, unseen by its parent, and runs on when the calling thread ends."""
    for request in (_PTRACE_SEIZE, _PTRACE_INTERRUPT):
        _checked(_libc.ptrace(request, thread, None, None))


def ptrace(request: int, thread: int, address: int = 0, data: object = None) -> int:
    return _checked(_libc.ptrace(request, thread, ctypes.c_long(address), data))


def share(thread: int, other: int, what: int) -> bool:
    """Their table of descriptors, or their root and current folders."""
    return not _checked(_libc.syscall(_KCMP[platform.machine()], thread, other, what, 0, 0))


def is_in_epoll(pid: int, fd: int, epoll: int, number: int) -> bool:
    """Whether the process's `fd` is the file that was first added to `epoll` as `number`."""
    slot = (ctypes.c_uint32 * 3)(epoll, number, 0)
    kcmp = _KCMP[platform.machine()]
    return not _libc.syscall(kcmp, pid, pid, _KCMP_EPOLL_MEMBER, ctypes.c_long(fd), slot)


def has_socket_option(fd: int, level: int, name: int, question: bytes) -> bool:
    """For an option that is about something, which Python's getsockopt cannot say."""
    size = ctypes.c_uint32(len(question))
    text = ctypes.create_string_buffer(question)
    return not _libc.getsockopt(fd, level, name, text, ctypes.byref(size))


def is_message_queue(path: str) -> bool:
    kind = (ctypes.c_long * 16)()  # A `struct statfs`, which begins with it.
    return not _libc.statfs(path.encode(), kind) and kind[0] == _MESSAGE_QUEUES


def last_users(semaphores: int, count: int) -> set[int]:
    """The pids that last changed each of a System V set."""
    return {_libc.semctl(semaphores, number, _SEMAPHORE_PID) for number in range(count)}


def remove_system_v(kind: str, id_: int) -> None:
    """`kind` is shm, sem or msg."""
    _checked(getattr(_libc, f"{kind}ctl")(id_, 0, 0))


def return_large_blocks() -> None:
    """To the kernel, once freed. glibc would keep the largest for each thread that had one."""
    _libc.mallopt(_MMAP_THRESHOLD, 128 << 10)


def set_thread_groups(groups: Sequence[int]) -> None:
    """Of this thread alone; libc's wrapper changes every thread."""
    array = (ctypes.c_uint32 * len(groups))(*groups)
    _checked(_libc.syscall(_SETGROUPS[platform.machine()], ctypes.c_long(len(groups)), array))


def set_thread_file_ids(uid: int, gid: int) -> None:
    """The ids with which this thread uses files. Leaving 0 drops the powers over files too."""
    _libc.setfsgid(gid)
    _libc.setfsuid(uid)
    # These calls report no error. An invalid id reads the value in force.
    if (_libc.setfsuid(-1) & 0xFFFFFFFF, _libc.setfsgid(-1) & 0xFFFFFFFF) != (uid, gid):
        raise PermissionError(f"cannot act as user {uid}")


def set_thread_capability(number: int, effective: bool) -> bool:
    """Of this thread alone, within what it is permitted. Returns what it was."""
    header, sets = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0), (ctypes.c_uint32 * 6)()
    _checked(_libc.capget(header, sets))
    word, bit = 3 * (number // 32), 1 << number % 32
    was = bool(sets[word] & bit)
    if was != effective:
        sets[word] ^= bit
        _checked(_libc.capset(header, sets))
    return was


def set_thread_capabilities(effective: int) -> int:
    """The same for the whole set, as a mask."""
    header, sets = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0), (ctypes.c_uint32 * 6)()
    _checked(_libc.capget(header, sets))
    was: int = sets[0] | sets[3] << 32
    sets[0], sets[3] = effective & sets[1], effective >> 32 & sets[4]
    _checked(_libc.capset(header, sets))
    return was


def unshare_thread_folders() -> None:
    """From now on this thread's root directory and current folder are its own."""
    _checked(_libc.unshare(_CLONE_FS))


@contextmanager
def detached_tmpfs() -> Iterator[tuple[int, Callable[[], object]]]:
    """Its root, which has no path and no way up, and a function that makes it read-only."""

    def configure(command: int, key: bytes | None = None) -> int:
        return _checked(_libc.syscall(_FSCONFIG, context, command, key, None, ctypes.c_long(0)))

    with ExitStack() as stack:
        stack.callback(os.close, context := _checked(_libc.syscall(_FSOPEN, b"tmpfs", 1)))
        configure(_CREATE)
        stack.callback(os.close, root := _checked(_libc.syscall(_FSMOUNT, context, 1, 0)))
        yield root, lambda: (configure(_SET_FLAG, b"ro"), configure(_RECONFIGURE))


def memory_file(name: str) -> int:
    """conda-forge's Python, which the bundle has, is built without this call and the next."""
    return _checked(_libc.memfd_create(name.encode(), _MEMFD_CLOEXEC))


def process_handle(pid: int) -> int:
    """It becomes readable when the process ends."""
    return _checked(_libc.syscall(_PIDFD_OPEN, ctypes.c_long(pid), ctypes.c_long(0)))


def copy_descriptor(pid: int, fd: int) -> int:
    """Another process's, which only its tracer could have."""
    with open(process_handle(pid)) as process:
        return _checked(_libc.syscall(_PIDFD_GETFD, *map(ctypes.c_long, (process.fileno(), fd, 0))))


def quota_left(fd: int, uid: int) -> int | None:
    """Bytes below the user's hard limit on the file system of `fd`. None if it tells of none."""
    quota = (ctypes.c_uint64 * 9)()  # The limit in KiB is first, and the bytes in use third.
    asked = (ctypes.c_uint(_GET_USER_QUOTA), ctypes.c_uint(uid))
    if _libc.syscall(_QUOTACTL_FD, fd, *asked, quota) or not quota[0]:
        return None
    return max(0, int(quota[0]) * 1024 - int(quota[2]))


def peer_groups(connection: int) -> tuple[int, ...]:
    """Python's getsockopt stops at 256 groups, and directory services give out more."""
    groups = (ctypes.c_uint32 * _MOST_GROUPS)()
    size = ctypes.c_uint32(ctypes.sizeof(groups))
    option = (socket.SOL_SOCKET, _SO_PEERGROUPS)
    _checked(_libc.getsockopt(connection, *option, groups, ctypes.byref(size)))
    return tuple(groups[: size.value // 4])


def peek(pipe: int) -> bytes:
    """What waits in a pipe, without taking it out."""
    reading, writing = os.pipe()
    try:
        size = fcntl.fcntl(pipe, fcntl.F_GETPIPE_SZ)
        if size > fcntl.fcntl(writing, fcntl.F_GETPIPE_SZ):
            fcntl.fcntl(writing, fcntl.F_SETPIPE_SZ, size)
        try:
            count = _checked(_libc.tee(pipe, writing, ctypes.c_size_t(size), os.SPLICE_F_NONBLOCK))
        except BlockingIOError:
            return b""
        return os.read(reading, count)
    finally:
        os.close(reading)
        os.close(writing)


def unshare_namespace(kind: str) -> None:
    """Of this thread alone, as is the next."""
    _checked(_libc.unshare(_NAMESPACES[kind]))


def join_namespace(fd: int) -> None:
    unshare_thread_folders()  # Or a mount namespace is refused.
    _checked(_libc.setns(fd, 0))


def make_mounts_follow() -> None:
    """They get their parent namespace's changes, and pass none back."""
    _checked(_libc.mount(None, b"/", None, ctypes.c_ulong(_RECURSIVE | _SLAVE), None))


def bind_mount(source: str, target: str) -> None:
    paths = map(os.fsencode, (source, target))
    _checked(_libc.mount(*paths, None, ctypes.c_ulong(_BIND), None))


def make_bindable(path: str) -> None:
    _checked(_libc.mount(None, path.encode(), None, ctypes.c_ulong(_PRIVATE), None))


def clone_tree(path: str) -> int:
    """The mounts at and below a path, attached nowhere. They get the originals' changes."""
    return _checked(_libc.syscall(_OPEN_TREE, HERE, path.encode(), _WHOLE_CLONE | os.O_CLOEXEC))


def attach_tree(tree: int, target: bytes) -> None:
    """No link is followed in the last step."""
    flags = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW
    with ExitStack() as stack:
        stack.callback(os.close, place := os.open(target, flags))
        _checked(_libc.syscall(_MOVE_MOUNT, tree, b"", place, b"", _BY_DESCRIPTORS))


def detach_tree(target: bytes) -> None:
    _checked(_libc.umount2(target, _LAZILY))


def make_mounts_private() -> None:
    """They get no changes, and pass none on."""
    _checked(_libc.mount(None, b"/", None, ctypes.c_ulong(_RECURSIVE | _PRIVATE), None))


def mount(kind: str, target: str, flags: int, options: str) -> None:
    """`flags` are among ST_RDONLY, ST_NOSUID, ST_NODEV and ST_NOEXEC, here and in the next."""
    names = map(os.fsencode, ("reprise", target, kind))
    _checked(_libc.mount(*names, ctypes.c_ulong(flags), options.encode()))


def restrict_mount(target: str, flags: int) -> None:
    """This mount alone, and not its file system."""
    all_flags = ctypes.c_ulong(_REMOUNT | _BIND | flags)
    _checked(_libc.mount(None, os.fsencode(target), None, all_flags, None))


def set_link_up(device: str) -> None:
    with socket.socket(type=socket.SOCK_DGRAM) as handle:
        fcntl.ioctl(handle, _SET_FLAGS, struct.pack("16sH22x", device.encode(), _UP))


def open_tap(name: str) -> int:
    """A new device, which lasts as long as the descriptor."""
    fd = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(fd, _SET_TUN, struct.pack("16sH22x", name.encode(), _BARE_TAP))
    return fd


def set_bridge_port(bridge: str, device: str, attached: bool) -> None:
    request = struct.pack("16si20x", bridge.encode(), socket.if_nametoindex(device))
    with socket.socket(type=socket.SOCK_DGRAM) as handle:
        try:
            fcntl.ioctl(handle, _ADD_PORT if attached else _REMOVE_PORT, request)
        except OSError as error:
            if error.errno != (errno.EBUSY if attached else errno.EINVAL):  # It is so already.
                raise


def _checked(result: int) -> int:
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result

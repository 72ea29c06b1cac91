/* From a system call's arguments to the change that it asks for. */
#include "calls.h"
#include "undo.h"

#include <linux/aio_abi.h>
#include <linux/falloc.h>
#include <sys/mman.h>
#include <sys/socket.h>

#define APPEND_THIS 0x10 /* RWF_APPEND */

static bool set(struct change *change, enum change_kind kind, long fd, long path, bool follow) {
    change->kind = kind;
    change->at = (struct target){fd, (const char *)path, follow};
    return true;
}

static bool opening(struct change *change, long fd, long path, int flags) {
    change->flags = flags;
    bool writes =
        flags & (O_WRONLY | O_RDWR | O_CREAT | O_TRUNC) && !(flags & (O_PATH | O_DIRECTORY));
    return writes && path && set(change, OPEN, fd, path, !(flags & (O_NOFOLLOW | O_EXCL)));
}

static bool writing(struct change *change, long fd, int64_t offset, int64_t length) {
    change->offset = offset, change->length = length;
    return length > 0 && set(change, WRITE, fd, 0, true);
}

static bool gathering(struct change *change, const long *a, int64_t offset) {
    change->data = a[1], change->pieces = a[2];
    return a[2] > 0 && a[2] <= 1024 && writing(change, a[0], offset, 1); /* It is summed later. */
}

static bool copying(struct change *change, long fd, long offset_at, uint64_t length) {
    int64_t offset = -1;
    bool readable = !offset_at || peek(change, &offset, offset_at, sizeof offset);
    return readable && writing(change, fd, offset, length > INT32_MAX ? INT32_MAX : length);
}

static bool overwriting(struct change *change, long fd, long path, int64_t offset, int64_t length) {
    change->offset = offset, change->length = length;
    return offset >= 0 && length >= 0 && set(change, OVERWRITE, fd, path, true);
}

static bool allocating(struct change *change, const long *a) {
    int64_t length = 0;
    if (a[1] & (FALLOC_FL_PUNCH_HOLE | FALLOC_FL_ZERO_RANGE))
        length = a[3];
    if (a[1] & (FALLOC_FL_COLLAPSE_RANGE | FALLOC_FL_INSERT_RANGE))
        length = INT64_MAX;
    return overwriting(change, a[0], 0, a[2], length);
}

static bool cloning(struct change *change, const long *a) {
    struct {
        int64_t fd, from, length, to;
    } range = {0};
    uint32_t request = a[1];
    if (request != CLONE_FILE &&
        (request != CLONE_RANGE || !peek(change, &range, a[2], sizeof range)))
        return false;
    return overwriting(change, a[0], 0, range.to, range.length ? range.length : INT64_MAX);
}

static bool restamping(struct change *change, long fd, long path, int flags) {
    char first = 1;
    if (path && flags & AT_EMPTY_PATH)
        peek(change, &first, path, 1);
    return set(change, RESTAMP, fd, first ? path : 0, !(flags & AT_SYMLINK_NOFOLLOW));
}

static bool creating(struct change *change, long fd, long path, int type) {
    change->flags = type;
    return path && set(change, CREATE, fd, path, false);
}

static bool binding(struct change *change, const long *a) {
    struct {
        sa_family_t family;
        char first;
    } address;
    bool named = a[2] > 2 && peek(change, &address, a[1], 3) && address.family == AF_UNIX;
    return named && address.first && creating(change, AT_FDCWD, a[1] + 2, 0);
}

static bool renaming(struct change *change, long fd, long path, long to_fd, long to, int flags) {
    change->to = (struct target){to_fd, (const char *)to, false};
    change->flags = flags;
    return path && to && set(change, RENAME, fd, path, false);
}

/* Its writes happen at some later time. */
static bool submitting(struct change *change, const long *a) {
    for (long n = 0, at; n < a[1] && peek(change, &at, a[2] + n * sizeof at, sizeof at); n++) {
        struct iocb block;
        if (peek(change, &block, at, sizeof block) &&
            (block.aio_lio_opcode == IOCB_CMD_PWRITE || block.aio_lio_opcode == IOCB_CMD_PWRITEV))
            return set(change, UNSEEN, block.aio_fildes, 0, true);
    }
    return false;
}

/* False if the call changes no file. `change` begins as zeros, but for its thread. */
bool decode(long number, const long *a, struct change *change) {
    uint64_t flags;
    switch (number) {
    case SYS_write: change->data = a[1]; return writing(change, a[0], -1, a[2]);
    case SYS_pwrite64: change->data = a[1]; return writing(change, a[0], a[3], a[2]);
    case SYS_writev: return gathering(change, a, -1);
    case SYS_pwritev2: change->flags = a[5] & APPEND_THIS ? O_APPEND : 0; /* fallthrough */
    case SYS_pwritev: return gathering(change, a, a[3]);
    case SYS_sendfile: return copying(change, a[0], 0, a[3]);
    case SYS_splice:
    case SYS_copy_file_range: return copying(change, a[2], a[3], a[4]);
    case SYS_io_submit: return submitting(change, a);

    case SYS_open: return opening(change, AT_FDCWD, a[0], a[1]);
    case SYS_openat: return opening(change, a[0], a[1], a[2]);
    case SYS_creat: return opening(change, AT_FDCWD, a[0], O_WRONLY | O_CREAT | O_TRUNC);
    case SYS_openat2: return peek(change, &flags, a[2], 8) && opening(change, a[0], a[1], flags);

    case SYS_truncate: return a[0] && overwriting(change, AT_FDCWD, a[0], a[1], INT64_MAX);
    case SYS_ftruncate: return overwriting(change, a[0], 0, a[1], INT64_MAX);
    case SYS_fallocate: return allocating(change, a);
    case SYS_ioctl: return cloning(change, a);
    case SYS_mmap:
        change->offset = a[5], change->length = a[1], change->flags = a[2];
        return a[3] & MAP_SHARED && !(a[3] & MAP_ANONYMOUS) && set(change, MAP, a[4], 0, true);

    case SYS_chmod:
    case SYS_utime:
    case SYS_utimes: return a[0] && restamping(change, AT_FDCWD, a[0], 0);
    case SYS_fchmod: return restamping(change, a[0], 0, 0);
    case SYS_fchmodat:
    case SYS_futimesat: return restamping(change, a[0], a[1], 0);
    case SYS_fchmodat2_:
    case SYS_utimensat: return restamping(change, a[0], a[1], a[3]);

    case SYS_mkdir: return creating(change, AT_FDCWD, a[0], S_IFDIR);
    case SYS_mkdirat: return creating(change, a[0], a[1], S_IFDIR);
    case SYS_mknod: return creating(change, AT_FDCWD, a[0], a[1] & S_IFMT & ~S_IFREG ? 0 : S_IFREG);
    case SYS_mknodat: return creating(change, a[0], a[1], a[2] & S_IFMT & ~S_IFREG ? 0 : S_IFREG);
    case SYS_symlink:
    case SYS_link: return creating(change, AT_FDCWD, a[1], 0);
    case SYS_symlinkat: return creating(change, a[1], a[2], 0);
    case SYS_linkat: return creating(change, a[2], a[3], 0);
    case SYS_bind: return binding(change, a);

    case SYS_rmdir: change->flags = AT_REMOVEDIR; /* fallthrough */
    case SYS_unlink: return a[0] && set(change, REMOVE, AT_FDCWD, a[0], false);
    case SYS_unlinkat: change->flags = a[2]; return a[1] && set(change, REMOVE, a[0], a[1], false);
    case SYS_rename: return renaming(change, AT_FDCWD, a[0], AT_FDCWD, a[1], 0);
    case SYS_renameat: return renaming(change, a[0], a[1], a[2], a[3], 0);
    case SYS_renameat2: return renaming(change, a[0], a[1], a[2], a[3], a[4]);
    default: return false;
    }
}

/* The system calls that can change a file, for the filter and for `syscall()`. */
#pragma once

#include <sys/syscall.h>

#define SYS_fchmodat2_ 452
#define CLONE_FILE 0x40049409
#define CLONE_RANGE 0x4020940d

/* These only with certain arguments. */
#define SOME_CALLS(X) X(SYS_open) X(SYS_openat) X(SYS_mmap) X(SYS_ioctl)
#define ALL_CALLS(X) \
    X(SYS_write) X(SYS_pwrite64) X(SYS_writev) X(SYS_pwritev) X(SYS_pwritev2) X(SYS_creat) \
    X(SYS_openat2) X(SYS_sendfile) X(SYS_splice) X(SYS_copy_file_range) X(SYS_io_submit) \
    X(SYS_truncate) X(SYS_ftruncate) X(SYS_fallocate) X(SYS_chmod) X(SYS_fchmod) X(SYS_fchmodat) \
    X(SYS_fchmodat2_) X(SYS_utime) X(SYS_utimes) X(SYS_futimesat) X(SYS_utimensat) X(SYS_mkdir) \
    X(SYS_mkdirat) X(SYS_mknod) X(SYS_mknodat) X(SYS_symlink) X(SYS_symlinkat) X(SYS_link) \
    X(SYS_linkat) X(SYS_bind) X(SYS_unlink) X(SYS_unlinkat) X(SYS_rmdir) X(SYS_rename) \
    X(SYS_renameat) X(SYS_renameat2)

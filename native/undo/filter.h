/* The seccomp filter that hands the recorder each change that the library has not seen to: those of
 * static programs, of Go, and of whatever else makes its system calls itself.
 *
 * criu/seccomp.py finds it in an image by SEEN. */
#pragma once

#include "calls.h"
#include "table.h"

#include <fcntl.h>
#include <linux/audit.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/mman.h>
#include <unistd.h>

#define READ(field, half) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field) + half)
#define ALLOW BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)
#define TRAP BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_USER_NOTIF)
#define UNLESS(test, value, skipped) BPF_JUMP(BPF_JMP | test | BPF_K, value, 0, skipped)
#define TRAP_UNLESS_SEEN READ(args[5], 4), UNLESS(BPF_JEQ, SEEN, 1), ALLOW, TRAP
#define ANY(number) UNLESS(BPF_JEQ, number, 4), TRAP_UNLESS_SEEN,
#define WITH(number, argument, bits) \
    UNLESS(BPF_JEQ, number, 7), READ(args[argument], 0), UNLESS(BPF_JSET, bits, 4), TRAP_UNLESS_SEEN, ALLOW,

/* Returns its listener, or -1. */
static inline int install_filter(void) {
    enum { WRITES = O_WRONLY | O_RDWR | O_CREAT | O_TRUNC, BRK_I386 = 45, KILLABLE = 1 << 5 };
    struct sock_filter steps[] = {
        /* A program of another architecture only has to show itself. */
        READ(arch, 0), BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, AUDIT_ARCH_X86_64, 4, 0),
        READ(nr, 0), UNLESS(BPF_JEQ, BRK_I386, 1), TRAP, ALLOW,
        READ(nr, 0),
        ALL_CALLS(ANY) WITH(SYS_open, 1, WRITES) WITH(SYS_openat, 2, WRITES)
        UNLESS(BPF_JEQ, SYS_ioctl, 8), READ(args[1], 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, CLONE_FILE, 1, 0), UNLESS(BPF_JEQ, CLONE_RANGE, 4),
        TRAP_UNLESS_SEEN, ALLOW,
        /* Its last argument has no room, so the mark is in the descriptor's. */
        UNLESS(BPF_JEQ, SYS_mmap, 7), READ(args[3], 0),
        BPF_JUMP(BPF_JMP | BPF_JSET | BPF_K, MAP_ANONYMOUS, 5, 0), UNLESS(BPF_JSET, MAP_SHARED, 4),
        READ(args[4], 4), UNLESS(BPF_JEQ, SEEN, 1), ALLOW, TRAP,
        ALLOW,
    };
    struct sock_fprog filter = {sizeof steps / sizeof *steps, steps};
    /* With KILLABLE, from Linux 5.19, no signal ends a call that the recorder has begun on. */
    int flags = SECCOMP_FILTER_FLAG_SPEC_ALLOW | SECCOMP_FILTER_FLAG_NEW_LISTENER;
    int listener = syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, flags | KILLABLE, &filter);
    return listener >= 0 ? listener : syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, flags, &filter);
}

/* Giving rights up. */
#include "native.h"

#include <errno.h>
#include <grp.h>
#include <linux/audit.h>
#include <linux/capability.h>
#include <linux/filter.h>
#include <linux/keyctl.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <stddef.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Keeps the permitted capabilities, for limit_capabilities to choose from. */
void become(uid_t uid, gid_t gid, const gid_t *groups, int count) {
    if (prctl(PR_SET_KEEPCAPS, 1) < 0 || setgroups(count, groups) < 0 ||
        setresgid(gid, gid, gid) < 0 || setresuid(uid, uid, uid) < 0)
        die("cannot become user %u", uid);
    /* Whoever has the agent's session keyring may use its keys. A sandbox may deny the call. */
    syscall(SYS_keyctl, KEYCTL_JOIN_SESSION_KEYRING, NULL);
}

static void capabilities_call(long number, struct __user_cap_data_struct sets[2]) {
    struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
    if (syscall(number, &header, sets) < 0)
        die("cannot %s capabilities", number == SYS_capget ? "read" : "limit");
}

/* Of those held, keeps the given ones, across exec too. */
void limit_capabilities(uint64_t capabilities) {
    struct __user_cap_data_struct sets[2];
    capabilities_call(SYS_capget, sets);
    capabilities &= sets[0].permitted | (uint64_t)sets[1].permitted << 32;
    for (int half = 0; half < 2; half++)
        sets[half].effective = sets[half].permitted = sets[half].inheritable =
            (uint32_t)(capabilities >> 32 * half);
    capabilities_call(SYS_capset, sets);
    for (int number = 0; number < 64; number++)
        if (capabilities >> number & 1 &&
            prctl(PR_CAP_AMBIENT, PR_CAP_AMBIENT_RAISE, number, 0, 0) < 0)
            die("cannot keep capability %d", number);
}

/* Root needs none to keep its own across exec, and a container's programs have none. */
void drop_inheritable(void) {
    struct __user_cap_data_struct sets[2];
    capabilities_call(SYS_capget, sets);
    sets[0].inheritable = sets[1].inheritable = 0;
    capabilities_call(SYS_capset, sets);
}

void limit_bounds(uint64_t bounds) {
    for (int number = 0; number < 64; number++)
        if (!(bounds >> number & 1) && prctl(PR_CAPBSET_DROP, number, 0, 0, 0) < 0 &&
            errno != EINVAL)
            die("cannot drop capability %d", number);
}

/* The file is as linux/seccomp.py writes it, and is closed. */
void install_filters(int file) {
    static struct sock_filter steps[BPF_MAXINSNS];
    struct sock_fprog filter = {0, steps};
    ssize_t count = lseek(file, 0, SEEK_SET);
    while (count >= 0 && (count = read(file, &filter.len, sizeof filter.len)) > 0) {
        ssize_t size = filter.len * sizeof *steps;
        if (filter.len > BPF_MAXINSNS || read(file, steps, size) != size ||
            syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, 0, &filter) < 0)
            count = -1;
    }
    if (count < 0)
        die("cannot install the container's seccomp filters");
    close(file);
}

/* The user is mapped to itself, and nobody else is mapped. */
void enter_own_user_namespace(void) {
    char users[64], groups[64];
    snprintf(users, sizeof users, "%u %u 1", geteuid(), geteuid());
    snprintf(groups, sizeof groups, "%u %u 1", getegid(), getegid());
    if (unshare(CLONE_NEWUSER) < 0)
        die("cannot make a user namespace, which a job needs where there is no site agent");
    write_file("/proc/self/setgroups", "deny");
    write_file("/proc/self/uid_map", users);
    write_file("/proc/self/gid_map", groups);
}

/* CRIU can dump neither a ring nor Multipath TCP, and programs fall back when the kernel seems to
 * have none. */
void deny_unsavable(void) {
    enum { MULTIPATH_TCP = 262 };
    struct sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        /* This call has one number on every architecture. */
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_io_uring_setup, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | ENOSYS),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_socket, 0, 5),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, arch)),
        BPF_JUMP(BPF_JMP | BPF_JSET | BPF_K, __AUDIT_ARCH_64BIT, 0, 3),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[2])),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, MULTIPATH_TCP, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPROTONOSUPPORT),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog filter = {sizeof steps / sizeof *steps, steps};
    /* Without the flag, older kernels slow the job down with a speculation defence. */
    int flags = SECCOMP_FILTER_FLAG_SPEC_ALLOW;
    if (syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, flags, &filter) == 0)
        return;
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) < 0 ||
        syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, flags, &filter) < 0)
        die("cannot install the job's seccomp filter");
}

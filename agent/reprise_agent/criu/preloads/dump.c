/* Preloaded into `criu dump`, which takes for granted that it may write anywhere, and may not.
 *
 * A file that has lost the name it was opened by, but has another, CRIU links into the job's
 * folder as link_remap.ID. That needs a capability that opens any file, and room in the folder. The
 * name collides with other jobs', and outlives a power cut. So no link is made: the worker is
 * handed the file itself. */
#include "system_v.h"
#include "worker.h"

#include <errno.h>
#include <fcntl.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Or CRIU's children would look for it under a descriptor that they do not have. */
__attribute__((constructor)) static void stay_here(void) {
    unsetenv("LD_PRELOAD");
}

static const char *link_remap(const char *path) {
    const char *name = strrchr(path, '/');
    return name && !strncmp(name, "/link_remap.", strlen("/link_remap.")) ? name + 1 : NULL;
}

static int hand_over(int file, const char *name) {
    char path[32];

    /* Not the job's own descriptor, closing which would write its pages back. */
    snprintf(path, sizeof path, "/proc/self/fd/%d", file);
    if ((file = open(path, O_PATH | O_CLOEXEC)) < 0)
        return -1;
    int result = tell("", name, file);
    close(file);
    return result;
}

int linkat(int from_folder, const char *from, int to_folder, const char *to, int flags) {
    if (flags & AT_EMPTY_PATH && link_remap(to))
        return hand_over(from_folder, link_remap(to));
    return syscall(SYS_linkat, from_folder, from, to_folder, to, flags);
}

/* When an image cannot be opened, CRIU passes a pointer that it never set. A crash then would leave
 * its code in the job, so the kernel has the first look. */
int unlinkat(int folder, const char *path, int flags) {
    if (syscall(SYS_faccessat, folder, path, F_OK) < 0 && errno == EFAULT)
        return -1;
    return link_remap(path) ? 0 : syscall(SYS_unlinkat, folder, path, flags);
}

/* A folder on the way to such a file's former name may have become a file, or a loop of links. CRIU
 * expects only that the name is missing. */
int look_at(int folder, const char *path, void *status, int flags) __asm__("fstatat");
int look_at(int folder, const char *path, void *status, int flags) {
    int result = syscall(SYS_newfstatat, folder, path, status, flags);
    if (result < 0 && (errno == ENOTDIR || errno == ELOOP))
        errno = ENOENT;
    if (result == 0 && !strcmp(path, "ns/ipc") && has_system_v_objects(folder))
        ((struct stat *)status)->st_ino ^= 1;
    /* A process needs one to enter a container, and no more. The worker refuses any other. */
    if (result == 0 && !strcmp(path, "ns/user"))
        return syscall(SYS_newfstatat, AT_FDCWD, "/proc/self/ns/user", status, flags);
    return result;
}
int look_at64(int, const char *, void *, int) __asm__("fstatat64") __attribute__((alias("fstatat")));

/* On a kernel with AppArmor, every dump makes a folder for policies in CRIU's own, which must not
 * be the user's to write. It is used only for a job in an AppArmor namespace, which then fails. */
char *mkdtemp(char *template) {
    static const char policies[] = ".criu.temp-aa-policy.";
    bool wanted = strncmp(template, policies, strlen(policies));
    return !wanted || (*mktemp(template) && mkdir(template, 0700) == 0) ? template : NULL;
}

/* What waits in a pty is left to supplement/ptys.py. */
ssize_t take(int fd, void *into, size_t size) __asm__("read");
ssize_t take(int fd, void *into, size_t size) {
    int before = errno;
    if (isatty(fd))
        return errno = EAGAIN, -1;
    return errno = before, syscall(SYS_read, fd, into, size);
}

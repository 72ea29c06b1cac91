/* Preloaded into `criu restore`, for two kinds of file that it cannot open as the job's user. */
#include <errno.h>
#include <fcntl.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <unistd.h>

/* CRIU gives up on a pty's number after 32 tries, so criu/terminals.py puts it into the path. */
static int open_pty(int folder, const char *path, int flags, int wanted) {
    int number, fd = syscall(SYS_openat, folder, path, flags);
    if (fd < 0 || ioctl(fd, TIOCGPTN, &number) < 0 || number >= wanted)
        return fd;
    int higher = open_pty(folder, path, flags, wanted);
    close(fd);
    return higher;
}

/* Only root may set these. The worker gives a new IPC namespace the node's own. */
static bool is_ipc_limit(const char *path) {
    static const char *const STARTS[] = {"sys/kernel/sem", "sys/kernel/msg", "sys/kernel/shm",
                                         "sys/kernel/auto_msgmni", "sys/fs/mqueue/"};
    for (size_t n = 0; n < sizeof STARTS / sizeof *STARTS; n++)
        if (!strncmp(path, STARTS[n], strlen(STARTS[n])))
            return !strstr(path, "_next_id");
    return false;
}

int open_at(int folder, const char *path, int flags, int mode) __asm__("openat");
int open_at(int folder, const char *path, int flags, int mode) {
    const char *name = strrchr(path, '/');
    if (name && !strncmp(name, "/ptmx@", strlen("/ptmx@")) && strstr(path, "dev/")) {
        char *real = strndup(path, name + strlen("/ptmx") - path);
        int fd = open_pty(folder, real, flags, atoi(name + strlen("/ptmx@")));
        free(real);
        return fd;
    }
    if ((flags & O_ACCMODE) == O_RDWR && is_ipc_limit(path))
        return syscall(SYS_memfd_create, "", 0);
    return syscall(SYS_openat, folder, path, flags, mode);
}
int open_at64(int, const char *, int, int) __asm__("openat64") __attribute__((alias("openat")));

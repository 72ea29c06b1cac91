/* Preloaded into `criu dump` where there is no root, and so no opening of /proc/PID/map_files.
 *
 * CRIU then goes by a mapped file's path. For one that has none, the worker finds another way. */
#include "worker.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <sys/stat.h>
#include <sys/syscall.h>

static const char DELETED[] = " (deleted)";

int open_at(int folder, const char *path, int flags, int mode) __asm__("openat");
int open_at(int folder, const char *path, int flags, int mode) {
    char text[PATH_MAX] = "", question[96];
    int fd = syscall(SYS_openat, folder, path, flags, mode), pid, end = 0;
    if (fd >= 0 || errno != EPERM)
        return fd;
    ssize_t length = readlinkat(folder, path, text, sizeof text - 1) - strlen(DELETED);
    /* Its own view of a System V segment, in which it would look for holes. */
    if (!strncmp(path, "map_files/", strlen("map_files/")) && !strncmp(text, "/SYSV", 5))
        return open("/dev/zero", O_RDONLY);
    if (length > 0 && !strcmp(text + length, DELETED)) {
        snprintf(question, sizeof question, "/proc/self/fd/%d", folder);
        memset(text, 0, sizeof text);
        if (readlink(question, text, sizeof text - 1) > 0 &&
            sscanf(text, "/proc/%d/map_files%n", &pid, &end) == 1 && end) {
            snprintf(question, sizeof question, "mapping %d %.40s", pid, path);
            fd = ask(question);
        }
    }
    errno = EPERM;
    return fd;
}
int open_at64(int, const char *, int, int) __asm__("openat64") __attribute__((alias("openat")));

/* Of a System V segment, CRIU only wants to know whether it has huge pages. */
int look(const char *path, struct stat *status) __asm__("stat");
int look(const char *path, struct stat *status) {
    static const char OWN[] = "/proc/self/map_files/";
    if (!strncmp(path, OWN, strlen(OWN)))
        return *status = (struct stat){.st_dev = 0xffff}, 0;
    return syscall(SYS_newfstatat, AT_FDCWD, path, status, 0);
}
int look64(const char *, struct stat *) __asm__("stat64") __attribute__((alias("stat")));

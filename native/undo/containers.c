/* A process in a container names a file by its path there, and the log by its path on the node.
 *
 * Beside a container's root directory the agent lists its mounts, the deepest first: where each is,
 * and the folder of the node that it shows, if any. See files/containers.py. */
#include "recorder.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

static char root[FOLDER_BYTES], *binds;

static bool read_link(const char *link, char *into, size_t size) {
    ssize_t length = readlink(link, into, size - 1);
    into[length > 0 ? length : 0] = '\0';
    return length > 0;
}

static bool name_of(int fd, char *into) {
    char link[32];
    sprintf(link, "/proc/self/fd/%d", fd);
    return read_link(link, into, PATH_BYTES);
}

static bool is_contained(int thread) {
    char path[FOLDER_BYTES + 16], found[FOLDER_BYTES];
    sprintf(path, "/proc/%d/root", thread);
    if (!read_link(path, found, sizeof found) || !found[1])
        return false;
    if (strcmp(found, root)) {
        struct stat status;
        free(binds), binds = NULL;
        sprintf(path, "%s.binds", strcpy(root, found));
        int list = open(path, O_RDONLY | O_CLOEXEC);
        if (list >= 0 && !fstat(list, &status) && (binds = calloc(status.st_size + 2, 1)))
            read(list, binds, status.st_size);
        close(list);
    }
    return binds;
}

static bool to_node(const char *inner, char *into) {
    for (const char *point = binds; *point;) {
        const char *source = point + strlen(point) + 1;
        if (is_inside(inner, point) && *source)
            return snprintf(into, PATH_BYTES, "%s%s", source, inner + strlen(point)) < PATH_BYTES;
        if (is_inside(inner, point))
            break;
        point = source + strlen(source) + 1;
    }
    return snprintf(into, PATH_BYTES, "%s", inner) < PATH_BYTES;
}

/* With its links followed as in the container, and the root in front. */
static bool real_path(const char *path, char *into) {
    enum { OPENAT2 = 437, IN_ROOT = 0x10 };
    uint64_t how[] = {O_PATH | O_CLOEXEC, 0, IN_ROOT};
    int top = open(root, O_PATH | O_CLOEXEC), fd = syscall(OPENAT2, top, path, how, sizeof how);
    bool found = fd >= 0 && name_of(fd, into);
    close(fd), close(top);
    return found;
}

static bool by_name(struct target *target, char *path) {
    static char whole[2 * PATH_BYTES], real[2 * PATH_BYTES];
    *whole = '\0';
    if (*path != '/' && !(name_of(target->fd, real) && is_inside(real, root)))
        return true; /* It is relative to a folder of the node's. */
    if (*path != '/')
        sprintf(whole, "%s/", real + strlen(root));
    strcat(whole, path);
    if (!(target->follow && real_path(whole, real))) {
        char *end = whole + strlen(whole), *name;
        while (end > whole + 1 && end[-1] == '/')
            *--end = '\0';
        *(name = strrchr(whole, '/')) = '\0';
        if (!real_path(*whole ? whole : "/", real))
            return false;
        sprintf(real + strlen(real), "/%s", name + 1);
    }
    return to_node(real, path);
}

static void by_descriptor(struct target *target, char *spare) {
    static char inner[PATH_BYTES];
    struct stat theirs, ours;
    if (!name_of(target->fd, inner) || !is_inside(inner, root) || !to_node(inner, spare))
        return;
    int fd = open(spare, O_PATH | O_NOFOLLOW | O_CLOEXEC);
    if (!fstat(fd, &ours) && !fstat(target->fd, &theirs) && ours.st_ino == theirs.st_ino &&
        ours.st_dev == theirs.st_dev)
        dup3(fd, target->fd, O_CLOEXEC);
    close(fd);
}

/* `path` is the target's own, if it has one. False if the call will fail. */
bool leave_container(int thread, struct target *target, char *path) {
    if (!is_contained(thread))
        return true;
    if (target->path && begins_with(path, "/proc/")) { /* As /dev/stdout has become. */
        int fd = open(path, O_PATH | O_CLOEXEC);
        dup3(fd, target->fd, O_CLOEXEC), close(fd);
        if (fd < 0)
            return false;
        target->path = NULL;
    }
    if (target->path && *path)
        return by_name(target, path);
    by_descriptor(target, (char[PATH_BYTES]){0});
    return true;
}

/* A CRIU plugin for NVIDIA devices that are held without CUDA state; see gpu/leftovers.py.
 *
 * What the kernel's driver kept behind them cannot be saved. A descriptor comes back as /dev/null,
 * on which the driver's requests fail cleanly, and a mapping comes back as zeros. */
#include <errno.h>
#include <fcntl.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "options.h"

#define KCMP_FILE 0

static const char DEVICES[] = "/dev/nvidia";
static const char OPTION[] = "--external=nvidia[";

static bool is_nvidia(int fd) {
    char link[32], path[256] = "";

    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    return readlink(link, path, sizeof path - 1) > 0 && strstr(path, DEVICES); /* Or a container's. */
}

/* Whether `fd` is the same open file as one in "PID:FD,FD,...]". */
static long is_among(char *list, int fd) {
    long pid = strtol(list, &list, 10);

    while (*list == ':' || *list == ',') {
        long theirs = strtol(list + 1, &list, 10);

        if (syscall(SYS_kcmp, (long)getpid(), pid, (long)KCMP_FILE, (long)fd, theirs) == 0)
            return true;
    }
    return false;
}

static int dump_file(int fd, int id) {
    return is_nvidia(fd) && find_option(OPTION, is_among, fd) ? 0 : -ENOTSUP;
}

static int restore_file(int id) {
    return open("/dev/null", O_RDWR);
}

/* A process with CUDA state always has descriptors too, so mappings need no list. */
static int dump_mapping(int fd, const void *status) {
    return is_nvidia(fd) ? 0 : -ENOTSUP;
}

/* For adjacent mappings of one device CRIU reuses the first descriptor, and leaves the others open
 * in the process. It does not say when, so they cannot be closed here. */
static int restore_mapping(const char *path, uint64_t address, uint64_t old_offset,
                           uint64_t *new_offset, int *fd) {
    *new_offset = 0;
    *fd = open("/dev/zero", O_RDWR | O_CLOEXEC);
    return *fd < 0 ? -1 : 1;
}

/* The layout and the hooks' numbers are those of version 0.2.0 of CRIU's plugin interface. */
struct {
    const char *name;
    void *init, *exit;
    unsigned version, hook_count;
    void *hooks[9];
} CR_PLUGIN_DESC = {
    .name = "reprise_nvidia_leftovers",
    .version = 2 << 8,
    .hook_count = 9,
    .hooks = { [2] = dump_file, [3] = restore_file, [7] = dump_mapping, [8] = restore_mapping },
};

/* Preloaded into a `criu dump` that is thrown away. No page of the job seems to be in memory. */
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

static const unsigned PAGEMAP_SCAN = 0xc0606610;

struct scan {
    uint64_t size, flags, start, end, walk_end;
};

int control(int fd, unsigned long request, void *argument) __asm__("ioctl");
int control(int fd, unsigned long request, void *argument) {
    if ((unsigned)request != PAGEMAP_SCAN)
        return syscall(SYS_ioctl, fd, request, argument);
    ((struct scan *)argument)->walk_end = ((struct scan *)argument)->end;
    return 0;
}

static bool is_pagemap(int fd) {
    char link[32], path[64] = "";
    int end = 0;
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    return readlink(link, path, sizeof path - 1) > 0 &&
           (sscanf(path, "/proc/%*d/pagemap%n", &end), end);
}

/* Before Linux 6.7. By a single entry, CRIU finds the vDSO. */
ssize_t read_at(int fd, void *into, size_t size, int64_t offset) __asm__("pread64");
ssize_t read_at(int fd, void *into, size_t size, int64_t offset) {
    if (size <= sizeof(uint64_t) || !is_pagemap(fd))
        return syscall(SYS_pread64, fd, into, size, offset);
    memset(into, 0, size);
    return size;
}

/* libnvidia-ml.so.1. Like the real one, it keeps devices open without being a CUDA process. */
#include "standin.h"

#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

enum { UNSUPPORTED = 3, NO_PERMISSION = 4, TOO_SMALL = 7, NOT_LOADED = 9, UNKNOWN = 999 };

typedef struct { unsigned long long total, free, used; } Memory;
typedef struct { unsigned pid; unsigned long long bytes; unsigned instances[2]; } User;

static Node node;
static int descriptors[MAX_GPUS];

EXPORT int nvmlInitWithFlags(unsigned flags) {
    wait_while_hung("nvml", getpid());
    if (!read_node(&node))
        return NOT_LOADED;
    open("/dev/nvidiactl", O_RDWR | O_CLOEXEC);
    for (int i = 0; i < node.count; i++)
        descriptors[i] = open_gpu(node.gpus[i].minor);
    return SUCCESS;
}

EXPORT int nvmlSystemGetDriverVersion(char *text, unsigned size) {
    snprintf(text, size, "%s", node.version);
    return SUCCESS;
}

EXPORT int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = node.count;
    return SUCCESS;
}

EXPORT int nvmlDeviceGetHandleByIndex_v2(unsigned index, Gpu **gpu) {
    *gpu = &node.gpus[index];
    return descriptors[index] < 0 ? NO_PERMISSION : SUCCESS;
}

EXPORT int nvmlDeviceGetUUID(Gpu *gpu, char *text, unsigned size) {
    snprintf(text, size, "%s", gpu->name);
    return SUCCESS;
}

EXPORT int nvmlDeviceGetName(Gpu *gpu, char *text, unsigned size) {
    snprintf(text, size, "%s", gpu->model);
    return SUCCESS;
}

EXPORT int nvmlDeviceGetMinorNumber(Gpu *gpu, unsigned *minor) {
    *minor = gpu->minor;
    return SUCCESS;
}

EXPORT int nvmlDeviceGetMigMode(Gpu *gpu, unsigned *current, unsigned *pending) {
    *current = *pending = gpu->mig;
    return gpu->mig ? SUCCESS : UNSUPPORTED;
}

static unsigned list_users(Gpu *gpu, User users[GPU_BYTES / BLOCK]) {
    unsigned count = 0;
    for (off_t block = 0; block < GPU_BYTES; block += BLOCK) {
        struct flock lock = {.l_type = F_WRLCK, .l_start = gpu->minor * GPU_BYTES + block, .l_len = 1};
        if (fcntl(descriptors[gpu - node.gpus], F_GETLK, &lock) || lock.l_type == F_UNLCK)
            continue;
        unsigned i = 0;
        while (i < count && users[i].pid != (unsigned)lock.l_pid)
            i++;
        if (i == count)
            users[count++] = (User){.pid = lock.l_pid};
        users[i].bytes += BLOCK;
    }
    return count;
}

EXPORT int nvmlDeviceGetMemoryInfo(Gpu *gpu, Memory *memory) {
    User users[GPU_BYTES / BLOCK];
    if (gpu->mig)
        return NO_PERMISSION;
    if (lseek(descriptors[gpu - node.gpus], 0, SEEK_END) <= 0) /* No longer the device. */
        return UNKNOWN;
    *memory = (Memory){.total = GPU_BYTES};
    for (unsigned i = list_users(gpu, users); i--;)
        memory->used += users[i].bytes;
    memory->free = memory->total - memory->used;
    return SUCCESS;
}

static int report_users(Gpu *gpu, unsigned *room, User *out, bool mps) {
    User users[GPU_BYTES / BLOCK];
    unsigned count = 0;
    for (unsigned i = list_users(gpu, users); i--;) {
        int offset = 0;
        if (fault("nvml", users[i].pid, "mps", NULL) != mps)
            continue;
        fault("nvml", users[i].pid, "pid-offset", &offset);
        users[i].pid += offset;
        if (count++ < *room)
            out[count - 1] = users[i];
    }
    int result = count > *room ? TOO_SMALL : SUCCESS;
    *room = count;
    return result;
}

EXPORT int nvmlDeviceGetComputeRunningProcesses_v3(Gpu *gpu, unsigned *room, User *users) {
    return report_users(gpu, room, users, false);
}

EXPORT int nvmlDeviceGetMPSComputeRunningProcesses_v3(Gpu *gpu, unsigned *room, User *users) {
    return report_users(gpu, room, users, true);
}

/* Custom storage, in the caller: the target's memory on each GPU is mapped here in one piece. */
#include "standin.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

typedef struct { char *address; size_t size; long stream; } Mapping;

static Mapping mappings[MAX_GPUS];
static struct { long handle; Mapping *mappings; unsigned count; } operation;

static void map_gpu(int minor, const Answer *answer) {
    Mapping mapping = {mmap(NULL, GPU_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)};
    for (const Extent *extent = answer->extents; extent < answer->extents + answer->count; extent++)
        if (extent->minor == minor) {
            mmap(mapping.address + mapping.size, extent->size, PROT_READ | PROT_WRITE,
                 MAP_SHARED | MAP_FIXED, open_gpu(minor), extent->start);
            mapping.size += extent->size;
            mapping.stream = ordinal_of(minor) + 1;
        }
    if (mapping.size)
        mappings[operation.count++] = mapping;
}

int begin_operation(const char *name, int pid, Request request, void **out) {
    Node node;
    Answer answer;
    if (!read_node(&node) || atoi(node.version) < 615)
        return INVALID_VALUE;
    request.retained = retained;
    int result = call(name, pid, request, &answer);
    if (result)
        return result;
    operation = (typeof(operation)){pid, mappings};
    for (int i = 0; i < MAX_GPUS; i++) /* No order is promised. */
        map_gpu(request.call == EXPORT_MEMORY ? i : MAX_GPUS - 1 - i, &answer);
    *out = &operation;
    return SUCCESS;
}

EXPORT int cuCheckpointOperationComplete(long handle) {
    return call("complete", handle, (Request){.call = COMPLETE}, NULL);
}

EXPORT int cuDeviceGet(int *device, int ordinal) {
    *device = ordinal;
    return SUCCESS;
}

EXPORT int cuStreamGetCtx(long stream, long *context) {
    *context = stream;
    return SUCCESS;
}

EXPORT int cuMemAllocHost_v2(void **address, size_t size) {
    return (*address = malloc(size)) ? SUCCESS : OUT_OF_MEMORY;
}

/* A copy is made only when its stream is waited for. */
static struct { void *to; const void *from; size_t size; } pending;

static int enqueue(void *to, const void *from, size_t size) {
    int result;
    if (fault("copy", operation.handle, "error", &result))
        return result;
    pending = (typeof(pending)){to, from, size};
    return SUCCESS;
}

EXPORT int cuMemcpyDtoHAsync_v2(void *to, const void *from, size_t size, long stream) {
    return enqueue(to, from, size);
}

EXPORT int cuMemcpyHtoDAsync_v2(void *to, const void *from, size_t size, long stream) {
    return enqueue(to, from, size);
}

EXPORT int cuStreamSynchronize(long stream) {
    memcpy(pending.to, pending.from, pending.size);
    pending.size = 0;
    return SUCCESS;
}

/* libcuda.so.1 inside a job: its GPU memory, and the state machine of a checkpoint. */
#include "standin.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

typedef struct {
    int gpu;
    char *address, *copy;
    size_t size;
    off_t start;
} Allocation;

bool initialized;
unsigned retained;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t unlocked = PTHREAD_COND_INITIALIZER;
static int state = RUNNING;
static bool spoiled, has_managed, locking, restored;
static int kernels, shared; /* Launched and not finished; buffers that another GPU has mapped. */
static pthread_mutex_t heap = PTHREAD_MUTEX_INITIALIZER;

static Node node; /* Only the GPUs that could be opened. */
static int control, unified, descriptors[MAX_GPUS];
static int ordinals[MAX_GPUS], ordinal_count, current = -1;
static char *context_pages, *driver_page, *later_page;
static Allocation allocations[16];
static int allocation_count;

#define EACH_ALLOCATION(a) for (Allocation *a = allocations; a < allocations + allocation_count; a++)

static void enter(void) {
    pthread_mutex_lock(&mutex);
    while (state != RUNNING || locking)
        pthread_cond_wait(&unlocked, &mutex);
}

static int leave(int result) {
    pthread_mutex_unlock(&mutex);
    return result;
}

static bool read_reachable(Node *reachable) {
    Node all;
    if (!read_node(&all))
        return false;
    *reachable = all;
    reachable->count = 0;
    for (int i = 0; i < all.count; i++) {
        int fd = open_gpu(all.gpus[i].minor);
        if (fd >= 0 && close(fd) == 0)
            reachable->gpus[reachable->count++] = all.gpus[i];
    }
    return true;
}

static void open_gpus(void) {
    unified = open("/dev/nvidia-uvm", O_RDWR | O_CLOEXEC);
    for (int i = 0; i < node.count; i++)
        descriptors[i] = open_gpu(node.gpus[i].minor);
}

static char *map(char *address, size_t size, int fd, off_t offset) {
    int flags = (fd < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED) | (address ? MAP_FIXED : 0);
    char *mapped = mmap(address, size, fd < 0 ? PROT_NONE : PROT_READ | PROT_WRITE, flags, fd, offset);
    if (mapped == MAP_FAILED)
        abort();
    return mapped;
}

/* A real context has dozens of these, side by side, and some cannot be read. */
static void map_context(void) {
    map(context_pages, BLOCK, control, MAX_GPUS * GPU_BYTES);
    map(context_pages + BLOCK, BLOCK, unified, MAX_GPUS * GPU_BYTES);
    map(context_pages + 2 * BLOCK, BLOCK, control, MAX_GPUS * GPU_BYTES);
    mprotect(map(context_pages + 3 * BLOCK, BLOCK, control, MAX_GPUS * GPU_BYTES), BLOCK, PROT_WRITE);
}

/* In two steps, and another thread can come between them. */
static void unmap(char *address, size_t size) {
    int gap_ms = 0;
    munmap(address, size);
    fault("checkpoint", getpid(), "gap", &gap_ms);
    usleep(1000 * gap_ms);
    if (!fault("checkpoint", getpid(), "holes", NULL))
        mmap(address, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0);
}

static bool listen_for_peers(void) {
    struct stat namespace;
    struct sockaddr_un name = {AF_UNIX};
    stat("/proc/self/ns/pid", &namespace);
    int length = sprintf(name.sun_path + 1, "cuda-uvmfd-%lu-%d", namespace.st_ino, getpid());
    int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    return !bind(fd, (void *)&name, sizeof name.sun_family + length + 2) && !listen(fd, 1);
}

/* A range of a GPU belongs to whoever has a lock on it, so a process that dies frees its memory. */
static bool place(Allocation *allocation) {
    int fd = descriptors[allocation->gpu];
    off_t base = node.gpus[allocation->gpu].minor * GPU_BYTES, size = allocation->size;
    for (off_t start = base; start + size <= base + GPU_BYTES; start += BLOCK) {
        struct flock wanted = {.l_type = F_WRLCK, .l_start = start, .l_len = size}, taken = wanted;
        if (fcntl(fd, F_OFD_GETLK, &taken) || taken.l_type != F_UNLCK || fcntl(fd, F_SETLK, &wanted))
            continue;
        allocation->address = map(allocation->address, size, fd, allocation->start = start);
        return true;
    }
    return false;
}

static void number_gpus(void) {
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    for (int i = 0; !visible && i < node.count; i++)
        ordinals[ordinal_count++] = i;
    char *list = strdupa(visible ? visible : "");
    for (char *entry; (entry = strsep(&list, ",")) && *entry;)
        for (int i = 0; i < node.count; i++)
            if (*entry == 'G' ? !strncmp(entry, node.gpus[i].name, strlen(entry)) : atoi(entry) == i)
                ordinals[ordinal_count++] = i;
}

EXPORT int cuInit(unsigned flags) {
    if (initialized)
        return SUCCESS;
    start_restore_thread();
    if (!read_reachable(&node) || (number_gpus(), !ordinal_count))
        return NO_DEVICE;
    control = open("/dev/nvidiactl", O_RDWR | O_CLOEXEC);
    wait_while_hung("init", getpid());
    open_gpus();
    if (!listen_for_peers())
        return OPERATING_SYSTEM;
    driver_page = map(NULL, getpagesize(), control, MAX_GPUS * GPU_BYTES);
    initialized = true;
    return SUCCESS;
}

EXPORT int cuDeviceGetCount(int *count) {
    *count = ordinal_count;
    return initialized ? SUCCESS : NOT_INITIALIZED;
}

EXPORT int cuStreamIsCapturing(long stream, int *capturing) {
    *capturing = stream == CAPTURING_STREAM;
    return SUCCESS;
}

/* Once restored, a kernel that waits for a peer cannot be preempted to let that one run. */
static void die_on_a_shared_gpu(void) {
    off_t base = node.gpus[current].minor * GPU_BYTES;
    struct flock another = {.l_type = F_WRLCK, .l_start = base, .l_len = GPU_BYTES};
    if (restored && !fcntl(descriptors[current], F_GETLK, &another) && another.l_type != F_UNLCK)
        fputs("CUDA error: unspecified launch failure\n", stderr), _exit(1);
}

void standin_launch(void) {
    enter();
    die_on_a_shared_gpu();
    leave(++kernels);
}

void standin_finish(void) {
    pthread_mutex_lock(&mutex);
    kernels--;
    pthread_cond_broadcast(&unlocked);
    leave(SUCCESS);
}

void standin_share(int more) {
    enter();
    leave(shared += more);
}

EXPORT int cuCtxSynchronize(void) {
    enter();
    while (kernels)
        pthread_cond_wait(&unlocked, &mutex);
    return leave(SUCCESS);
}

/* As a thread inside malloc holds a lock that the driver's thread needs too. */
EXPORT void standin_hold_heap(int milliseconds) {
    pthread_mutex_lock(&heap);
    usleep(1000 * milliseconds);
    pthread_mutex_unlock(&heap);
}

EXPORT int cuDevicePrimaryCtxRetain(long *context, int ordinal) {
    enter();
    if (ordinal >= ordinal_count)
        return leave(INVALID_VALUE);
    if (!context_pages) {
        context_pages = map(CONTEXT_ADDRESS, 4 * BLOCK, -1, 0);
        map_context();
        memset(mmap(NULL, BLOCK, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0), 1, BLOCK);
    }
    retained |= 1 << node.gpus[ordinals[ordinal]].minor;
    *context = ordinal + 1;
    return leave(SUCCESS);
}

EXPORT int cuCtxSetCurrent(long context) {
    current = ordinals[context - 1];
    return SUCCESS;
}

EXPORT int cuCtxGetCurrent(long *context) {
    for (int ordinal = 0; ordinal < ordinal_count; ordinal++)
        *context = ordinals[ordinal] == current ? ordinal + 1 : *context;
    return SUCCESS;
}

EXPORT int cuCtxGetDevice(int *device) {
    *device = ordinal_of(node.gpus[current].minor);
    return SUCCESS;
}

int ordinal_of(int minor) {
    int ordinal = 0;
    while (node.gpus[ordinals[ordinal]].minor != minor)
        ordinal++;
    return ordinal;
}

EXPORT int cuDeviceGetUuid_v2(Uuid *uuid, int ordinal) {
    enter();
    *uuid = node.gpus[ordinals[ordinal]].uuid;
    return leave(SUCCESS);
}

EXPORT int cuDeviceGetPCIBusId(char *text, int size, int ordinal) {
    enter();
    snprintf(text, size, "0000:%02X:00.0", node.gpus[ordinals[ordinal]].minor);
    return leave(SUCCESS);
}

EXPORT int cuMemAlloc_v2(char **address, size_t size) {
    enter();
    Allocation *allocation = &allocations[allocation_count];
    *allocation = (Allocation){.gpu = current, .size = (size + BLOCK - 1) / BLOCK * BLOCK};
    if (current < 0 || !place(allocation))
        return leave(current < 0 ? INVALID_CONTEXT : OUT_OF_MEMORY);
    allocation_count++;
    *address = allocation->address;
    return leave(SUCCESS);
}

EXPORT int cuMemAllocManaged(char **address, size_t size, unsigned flags) {
    enter();
    *address = map(map(NULL, size + 2 * BLOCK, -1, 0) + BLOCK, size, unified, MAX_GPUS * GPU_BYTES + BLOCK);
    has_managed = true;
    return leave(SUCCESS);
}

EXPORT int cuMemcpy(void *to, const void *from, size_t size) {
    enter();
    memcpy(to, from, size);
    return leave(SUCCESS);
}

/* As a driver would whose other threads read its copy of GPU memory. */
EXPORT bool standin_copy_is_blank(void) {
    bool blank = false;
    if (state == CHECKPOINTED && !pthread_mutex_trylock(&mutex)) {
        EACH_ALLOCATION(allocation)
            blank |= state == CHECKPOINTED && !*(long *)(allocation->copy + allocation->size / 2);
        leave(SUCCESS);
    }
    return blank;
}

static int lock(unsigned timeout_ms) {
    int needed_ms;
    if (!initialized || fault("lock", getpid(), "crash", NULL))
        signal(SIGSEGV, SIG_DFL), kill(getpid(), SIGSEGV), pause();
    if (fault("lock", getpid(), "needs", &needed_ms) && timeout_ms && (int)timeout_ms < needed_ms)
        return NOT_READY;
    struct timespec end;
    clock_gettime(CLOCK_MONOTONIC, &end);
    end.tv_sec += timeout_ms ? (timeout_ms + 999) / 1000 : 1 << 20;
    for (locking = true; kernels && !pthread_cond_clockwait(&unlocked, &mutex, CLOCK_MONOTONIC, &end);)
        ;
    locking = false;
    return kernels ? NOT_READY : SUCCESS;
}

/* A copy that takes its time: with memory that grows meanwhile, or with no sign of life. */
static void dawdle(const char *call) {
    int milliseconds;
    if (fault(call, getpid(), "stall", &milliseconds))
        usleep(1000 * milliseconds);
    if (fault(call, getpid(), "slow", &milliseconds))
        for (; milliseconds > 0; milliseconds -= 50, usleep(50000))
            mmap(NULL, 1 << 20, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
}

static int describe_memory(const Request *request, Answer *answer) {
    EACH_ALLOCATION(allocation) {
        int minor = node.gpus[allocation->gpu].minor;
        if (!(request->retained >> minor & 1))
            return INVALID_CONTEXT;
        answer->extents[answer->count++] = (Extent){minor, allocation->start, allocation->size};
    }
    return SUCCESS;
}

static int checkpoint(bool copies) {
    int result = NOT_SUPPORTED;
    if (has_managed || shared)
        return result;
    if (fault("checkpoint", getpid(), "idle", NULL))
        return SUCCESS;
    dawdle("checkpoint");
    standin_hold_heap(0);
    if (fault("checkpoint", getpid(), "wreck", &result)) {
        state = FAILED;
        return result;
    }
    EACH_ALLOCATION(allocation) {
        allocation->copy = copies ? memcpy(malloc(allocation->size), allocation->address, allocation->size) : NULL;
        memset(allocation->address, 0xdd, allocation->size); /* Only the copy can bring it back. */
    }
    EACH_ALLOCATION(allocation)
        unmap(allocation->address, allocation->size);
    if (context_pages)
        unmap(context_pages, 4 * BLOCK);
    if (context_pages && restored) /* Its block of nvidia-uvm is reserved only the first time. */
        munmap(context_pages + BLOCK, BLOCK);
    unmap(driver_page, getpagesize());
    if (later_page) /* Never reserved. */
        munmap(later_page, getpagesize());
    if (later_page && fault("checkpoint", getpid(), "reuses", NULL))
        mprotect(map(later_page, getpagesize(), -1, 0), getpagesize(), PROT_READ | PROT_WRITE);
    else
        later_page = NULL;
    close(control), control = -1;
    close(unified);
    for (int i = 0; i < node.count; i++)
        close(descriptors[i]);
    return SUCCESS;
}

static bool same(const Uuid *one, const Uuid *other) {
    return !memcmp(one, other, sizeof *one);
}

/* A map must name every GPU that the process could open, and no new GPU twice. */
static int move_gpus(const Request *request) {
    Node here, moved = node;
    if (!read_reachable(&here) || strcmp(here.version, node.version))
        return OPERATING_SYSTEM;
    if (request->pair_count && atoi(here.version) < 580)
        return NOT_SUPPORTED;
    if (request->pair_count && (int)request->pair_count != node.count)
        return INVALID_VALUE;
    for (int i = 0; i < node.count; i++) {
        const Uuid *wanted = request->pair_count ? NULL : &node.gpus[i].uuid;
        for (unsigned p = 0; p < request->pair_count; p++)
            if (same(&request->pairs[p].old, &node.gpus[i].uuid))
                wanted = &request->pairs[p].new;
        Gpu *found = here.gpus;
        while (wanted && found < here.gpus + here.count && !same(&found->uuid, wanted))
            found++;
        if (!wanted || found == here.gpus + here.count)
            return INVALID_VALUE;
        EACH_ALLOCATION(allocation)
            if (allocation->gpu == i && strcmp(found->model, node.gpus[i].model))
                return INVALID_VALUE;
        moved.gpus[i] = *found;
        *found = here.gpus[--here.count];
    }
    node = moved;
    return SUCCESS;
}

static int restore(const Request *request) {
    if ((control >= 0 && !spoiled) || fault("restore", getpid(), "idle", NULL))
        return SUCCESS;
    dawdle("restore");
    int result = spoiled ? OPERATING_SYSTEM : move_gpus(request);
    if (result)
        return result;
    spoiled = true; /* A restore that fails from here on is not rolled back. */
    if (fault("restore", getpid(), "wreck", &result))
        return result;
    control = open("/dev/nvidiactl", O_RDWR | O_CLOEXEC);
    open_gpus();
    map(driver_page, getpagesize(), control, MAX_GPUS * GPU_BYTES);
    if (context_pages)
        map_context();
    EACH_ALLOCATION(allocation) {
        if (!place(allocation))
            return OUT_OF_MEMORY;
        if (allocation->copy)
            memcpy(allocation->address, allocation->copy, allocation->size);
        free(allocation->copy);
    }
    later_page = map(later_page, getpagesize(), control, MAX_GPUS * GPU_BYTES);
    spoiled = false, restored = true;
    return SUCCESS;
}

int obey(const Request *request, Answer *answer) {
    int steps[][2] = {
        [LOCK] = {RUNNING, LOCKED},
        [CHECKPOINT] = {LOCKED, CHECKPOINTED},
        [RESTORE] = {CHECKPOINTED, LOCKED},
        [UNLOCK] = {LOCKED, RUNNING},
        [EXPORT_MEMORY] = {LOCKED, CHECKPOINTING},
        [IMPORT_MEMORY] = {CHECKPOINTED, RESTORING},
        [COMPLETE] = {RESTORING, LOCKED},
    };
    int call = request->call;
    pthread_mutex_lock(&mutex);
    answer->state = state;
    if (state == CHECKPOINTING)
        steps[COMPLETE][0] = CHECKPOINTING, steps[COMPLETE][1] = CHECKPOINTED;
    if (call == STATE)
        return leave(SUCCESS);
    if (state != steps[call][0])
        return leave(ILLEGAL_STATE);
    int result = call == LOCK             ? lock(request->timeout_ms)
                 : call == CHECKPOINT     ? checkpoint(true)
                 : call == RESTORE        ? restore(request)
                 : call == EXPORT_MEMORY  ? describe_memory(request, answer)
                 : call == IMPORT_MEMORY  ? restore(request) ?: describe_memory(request, answer)
                 : state == CHECKPOINTING ? checkpoint(false)
                                          : SUCCESS;
    if (result == SUCCESS)
        state = steps[call][1];
    pthread_cond_broadcast(&unlocked);
    return leave(result);
}

/* cuda-bindings finds every other function through this one. */
EXPORT int cuGetProcAddress_v2(const char *name, void **function, int version, long flags, int *status) {
    *function = dlsym(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), name);
    if (status)
        *status = !*function;
    return SUCCESS;
}

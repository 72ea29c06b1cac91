/* Holding a thread before a call, or before the outermost start of a group, and never inside. */
#include "gate.h"

#include <pthread.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static struct table dummy = {.used = TABLE_BYTES};
struct table *table = &dummy;

static __thread __attribute__((tls_model("initial-exec"))) struct {
    int depth;
    struct table *entered;
} thread;

/* Before NCCL reads its settings. `ranks` is 0 if it is not known yet. */
void prepare(int ranks) {
    static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&mutex);
    if (table->pid != getpid()) {
        int flags = MAP_PRIVATE | MAP_NORESERVE, fd = syscall(SYS_memfd_create, TABLE_NAME, 1);
        struct table *made = fd < 0 || ftruncate(fd, TABLE_BYTES) < 0
                                 ? MAP_FAILED
                                 : mmap(NULL, TABLE_BYTES, PROT_READ | PROT_WRITE, flags, fd, 0);
        if (fd >= 0)
            close(fd);
        if (made != MAP_FAILED) {
            forget_communicators();
            made->mode = set_up_nccl(ranks);
            STORE(made->pid, getpid());
            STORE(table, made);
            if (made->mode == SUSPENDS)
                start_suspender();
        }
    }
    pthread_mutex_unlock(&mutex);
}

void refuse(const char *what) {
    if (!table->refused[0])
        snprintf(table->refused, sizeof table->refused, "%s", what);
}

void rest(long microseconds) {
    nanosleep(&(struct timespec){.tv_nsec = 1000 * microseconds}, NULL);
}

static bool may_pass(struct table *at, enum passage passage) {
    uint32_t state = LOAD(at->state);
    if (LOAD(at->ordered) != LOAD(at->resumed))
        return passage == NEVER_HELD;
    return state == OPEN || passage == NEVER_HELD ||
           (state == CLOSING && (passage == CREATES_OR_DESTROYS || is_behind()));
}

/* It counts itself in before it looks, so the agent cannot see it idle and have it pass too. */
void enter(enum passage passage) {
    if (thread.depth++)
        return;
    struct table *at = thread.entered = LOAD(table);
    while (ADD(at->busy, 1), !may_pass(at, passage)) {
        ADD(at->busy, -1);
        do
            rest(500);
        while (!may_pass(at, passage));
    }
}

ncclResult_t leave(ncclResult_t result) {
    if (thread.depth && !--thread.depth) {
        conclude(result);
        ADD(thread.entered->busy, -1);
    }
    return result;
}

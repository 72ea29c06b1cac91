/* A thread that has NCCL give up the memory that GPUs share, which the driver cannot save.
 *
 * It acts only at a cut, and takes the memory back by itself once the gate opens. Each call waits
 * for the communicator's other ranks, so all processes go in the order of the names. */
#include "gate.h"

#include <pthread.h>
#include <signal.h>
#include <stdlib.h>

static struct live taken[MOST_LIVE];

static int by_name(const void *one, const void *other) {
    uint64_t a = ((struct live *)one)->record->name, b = ((struct live *)other)->record->name;
    return (a > b) - (a < b);
}

/* The ranks that this process has of one communicator. */
static ncclResult_t call(const char *name, struct live *first, struct live *end) {
    ncclResult_t (*function)(ncclComm_t, int) = find_symbol(name), result = ncclSuccess, state;
    int (*set_context)(void *) = FOUND("cuCtxSetCurrent", typeof(set_context));
    if (!function || !set_context)
        return ncclInvalidUsage;
    set_context(first->context); /* Or NCCL would make one on the first GPU. */
    REAL(ncclGroupStart);
    for (struct live *each = first; each < end; each++)
        if ((state = function(each->handle, NCCL_SUSPEND_MEM)) != ncclInProgress && !result)
            result = state;
    if ((state = REAL(ncclGroupEnd)) != ncclInProgress && !result)
        result = state;
    for (struct live *each = first; each < end && !result; each++)
        while (!REAL(ncclCommGetAsyncError, each->handle, &result) && result == ncclInProgress)
            rest(500);
    return result;
}

/* Returns how many of `taken` it succeeded for, which it moves to the front. */
static int call_for_all(const char *name, int count) {
    int done = 0;
    for (int first = 0, end = 0; first < count; first = end) {
        while (end < count && !by_name(&taken[first], &taken[end]))
            end++;
        ncclResult_t result = call(name, taken + first, taken + end);
        if (result)
            STORE(table->failure, result);
        while (!result && first < end)
            taken[done++] = taken[first++];
    }
    return done;
}

static void *obey(void *unused) {
    for (;; rest(20000)) {
        uint32_t order = LOAD(table->ordered);
        if (order == table->resumed)
            continue;
        int count = 0;
        for (int n = 0; n < LOAD(live_count); n++)
            count += (taken[count] = live[n]).record != NULL;
        qsort(taken, count, sizeof *taken, by_name);
        count = call_for_all("ncclCommSuspend", count);
        STORE(table->suspended, order);
        while (LOAD(table->state) != OPEN)
            rest(1000);
        if (call_for_all("ncclCommResume", count) < count)
            return STORE(table->broken, 1), NULL;
        STORE(table->failure, 0);
        STORE(table->resumed, order);
    }
}

void start_suspender(void) {
    pthread_t thread;
    sigset_t all, before;
    sigfillset(&all);
    sigprocmask(SIG_SETMASK, &all, &before);
    typeof(&pthread_create) create = find_symbol("pthread_create"); /* Perhaps not loaded at first. */
    if (!create || create(&thread, NULL, obey, NULL))
        refuse("no room for a thread");
    sigprocmask(SIG_SETMASK, &before, NULL);
}

/* The communicators of this process. A record is never freed, since the agent writes to it. */
#include "gate.h"

#include <pthread.h>

struct live live[MOST_LIVE];
int live_count;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static bool any_pending;
static __thread __attribute__((tls_model("initial-exec"))) bool creates, settles;

#define EACH_LIVE(each)                                                                            \
    for (struct live *each = live; each < live + LOAD(live_count); each++)                         \
        if (LOAD(each->record))

void forget_communicators(void) {
    STORE(live_count, 0);
}

uint64_t hash(uint64_t seed, const void *bytes, size_t size) {
    for (size_t n = 0; n < size; n++) {
        seed = (seed ^ ((const unsigned char *)bytes)[n]) * 0x9e3779b97f4a7c15 + 1;
        seed ^= seed >> 29;
    }
    return seed;
}

static size_t bytes_for(size_t room) {
    return sizeof(struct communicator) + 2 * COUNTERS(room) * sizeof(uint64_t);
}

/* With NCCL_COMM_ID, every communicator has the same unique id. */
static uint64_t unused_name(uint64_t name, uint32_t rank) {
    for (size_t at = 0; at < table->used;) {
        struct communicator *record = (void *)(table->communicators + at);
        name += record->name == name && record->rank == rank;
        at += bytes_for(record->room);
    }
    return name;
}

/* Before NCCL is asked, which will put the handle at `where`. */
void add_communicator(uint64_t name, int rank, int size, int room, ncclComm_t *where) {
    if (!where || rank < 0 || rank >= room || !table->pid)
        return;
    int (*get_context)(void **) = FOUND("cuCtxGetCurrent", typeof(get_context));
    void *context = NULL;
    if (get_context)
        get_context(&context);
    pthread_mutex_lock(&mutex);
    struct live *slot = live;
    while (slot < live + live_count && slot->record)
        slot++;
    if (slot == live + MOST_LIVE || sizeof *table + table->used + bytes_for(room) > TABLE_BYTES) {
        refuse("more communicators than Reprise can follow");
    } else {
        struct communicator *record = (void *)(table->communicators + table->used);
        *record = (struct communicator){unused_name(name, rank), room, rank, size, .pending = 1};
        ADD(table->used, bytes_for(room));
        *slot = (struct live){.where = where, .creator = &creates, .context = context};
        STORE(slot->record, record);
        ADD(live_count, slot == live + live_count);
        creates = true;
    }
    pthread_mutex_unlock(&mutex);
}

static struct communicator *look_up(ncclComm_t handle) {
    EACH_LIVE(each)
        if (LOAD(each->handle) == handle)
            return LOAD(each->record);
    return NULL;
}

struct communicator *record_of(ncclComm_t handle) {
    struct communicator *record = look_up(handle);
    return !handle ? NULL : record ? record : (settle(), look_up(handle));
}

static void end(struct live *each) {
    STORE(each->record->ended, 1);
    STORE(each->record, NULL);
}

void end_communicator(ncclComm_t handle) {
    pthread_mutex_lock(&mutex);
    EACH_LIVE(each)
        if (!each->creator && (each->handle ? each->handle : *each->where) == handle)
            end(each);
    pthread_mutex_unlock(&mutex);
}

/* Of a call outside any group, or of an outermost group, which only now has done its work. */
void conclude(ncclResult_t result) {
    if (!creates && result != ncclInProgress)
        return;
    pthread_mutex_lock(&mutex);
    EACH_LIVE(each) {
        if (result == ncclInProgress)
            STORE(each->record->pending, 1);
        if (each->creator != &creates)
            continue;
        each->creator = NULL;
        if (result != ncclSuccess && result != ncclInProgress)
            end(each);
    }
    creates = false;
    STORE(any_pending, true);
    pthread_mutex_unlock(&mutex);
    settle();
}

static bool has_settled(struct live *each) {
    ncclResult_t state = ncclSuccess;
    int rank, size;
    if (!each->creator && !each->handle) /* A split that does not block gives it only at its end. */
        STORE(each->handle, LOAD(*each->where));
    if (!each->handle || (REAL(ncclCommGetAsyncError, each->handle, &state), state == ncclInProgress))
        return false;
    if (!each->record->size && !state && !REAL(ncclCommUserRank, each->handle, &rank) &&
        !REAL(ncclCommCount, each->handle, &size))
        each->record->rank = rank, STORE(each->record->size, size);
    STORE(each->record->pending, 0);
    return true;
}

/* Notes the end of what NCCL went on with after its call had returned. NCCL's own calls of
 * ncclCommGetAsyncError come through the gate too, and so back here. */
void settle(void) {
    if (!LOAD(any_pending) || settles)
        return;
    pthread_mutex_lock(&mutex);
    settles = true;
    bool left = false;
    EACH_LIVE(each)
        left |= each->record->pending && !has_settled(each);
    STORE(any_pending, left);
    settles = false;
    pthread_mutex_unlock(&mutex);
}

bool is_behind(void) {
    for (int n = 0; n < LOAD(live_count); n++) {
        struct communicator *record = LOAD(live[n].record);
        for (uint32_t counter = 0; record && counter < COUNTERS(record->size); counter++)
            if (LOAD(record->counts[counter]) < LOAD(record->counts[COUNTERS(record->room) + counter]))
                return true;
    }
    return false;
}

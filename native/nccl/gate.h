/* A library that is preloaded into a job, and holds its NCCL calls while the agent looks for a cut.
 *
 * It has no constructor, so it does nothing in a process that never calls NCCL. */
#pragma once

#include "table.h"
#include "types.h"

#include <stdbool.h>

#define EXPORT __attribute__((visibility("default")))
#define LOAD(place) __atomic_load_n(&(place), __ATOMIC_SEQ_CST)
#define STORE(place, value) __atomic_store_n(&(place), value, __ATOMIC_SEQ_CST)
#define ADD(place, value) __atomic_add_fetch(&(place), value, __ATOMIC_SEQ_CST)

/* symbols.c: the function that the caller would have had without this library, or NULL. */
void *find_symbol(const char *name);
#define FOUND(name, type)                                                                          \
    ({                                                                                             \
        static void *found;                                                                        \
        if (!LOAD(found))                                                                          \
            STORE(found, find_symbol(name));                                                       \
        (type) LOAD(found);                                                                        \
    })
#define REAL(name, ...)                                                                            \
    ({                                                                                             \
        typeof(&name) real = FOUND(#name, typeof(&name));                                          \
        real ? real(__VA_ARGS__) : ncclInvalidUsage;                                               \
    })

/* gate.c */
extern struct table *table; /* Until the first creation, and after one that failed, a dummy. */
enum passage { COUNTED, CREATES_OR_DESTROYS, NEVER_HELD };
void prepare(int ranks);
void enter(enum passage passage);
ncclResult_t leave(ncclResult_t result);
void refuse(const char *what);
void rest(long microseconds);

/* settings.c */
enum mode set_up_nccl(int ranks);

/* communicators.c */
struct live {
    ncclComm_t handle, *where;
    struct communicator *record;
    void *creator, *context;
};
enum { MOST_LIVE = 4096 };
extern struct live live[MOST_LIVE];
extern int live_count;
void forget_communicators(void);
uint64_t hash(uint64_t seed, const void *bytes, size_t size);
void add_communicator(uint64_t name, int rank, int size, int room, ncclComm_t *where);
struct communicator *record_of(ncclComm_t handle);
void end_communicator(ncclComm_t handle);
void conclude(ncclResult_t result);
void settle(void);
bool is_behind(void);

/* suspension.c */
void start_suspender(void);

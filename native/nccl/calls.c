/* The calls of NCCL that the gate follows. Each is counted before it is made, since it may wait for
 * a peer, which passes only if it sees that it is behind. */
#include "gate.h"

#include <time.h>
#include <unistd.h>

static struct communicator *count(ncclComm_t comm, int counter, cudaStream_t stream) {
    enter(COUNTED);
    struct communicator *record = record_of(comm);
    if (!record || counter < 0 || (uint32_t)counter >= COUNTERS(record->room)) {
        if (comm && !record)
            refuse("a communicator that it made behind Reprise's back");
        return NULL;
    }
    ADD(record->counts[counter], 1);
    /* The default stream cannot be captured. */
    if (stream && record->size > 1 && table->mode > ONE_RANK) {
        int (*is_capturing)(cudaStream_t, int *) = FOUND("cuStreamIsCapturing", typeof(is_capturing));
        int capturing = 0;
        if (is_capturing && is_capturing(stream, &capturing) == 0 && capturing)
            refuse("collectives in a CUDA graph");
    }
    return record;
}

#define LIST(...) __VA_ARGS__
#define STREAMED(name, counter, parameters, arguments)                                             \
    EXPORT ncclResult_t name(LIST parameters, ncclComm_t comm, cudaStream_t stream) {              \
        count(comm, counter, stream);                                                              \
        return leave(REAL(name, LIST arguments, comm, stream));                                    \
    }
#define BUFFERS const void *from, void *to, size_t size, ncclDataType_t type
#define PLAIN(name) STREAMED(name, COLLECTIVES, (BUFFERS), (from, to, size, type))
#define ROOTED(name) STREAMED(name, COLLECTIVES, (BUFFERS, int root), (from, to, size, type, root))
#define REDUCING(name) STREAMED(name, COLLECTIVES, (BUFFERS, ncclRedOp_t op), (from, to, size, type, op))

PLAIN(ncclAllGather)
PLAIN(ncclAlltoAll)
ROOTED(ncclBroadcast)
ROOTED(ncclGather)
ROOTED(ncclScatter)
REDUCING(ncclAllReduce)
REDUCING(ncclReduceScatter)
STREAMED(ncclReduce, COLLECTIVES, (BUFFERS, ncclRedOp_t op, int root), (from, to, size, type, op, root))
STREAMED(ncclSend, SENDS_TO(peer), (const void *from, size_t size, ncclDataType_t type, int peer),
         (from, size, type, peer))
STREAMED(ncclRecv, RECEIVES_FROM(peer), (void *to, size_t size, ncclDataType_t type, int peer),
         (to, size, type, peer))

/* NCCL's own would make this call through the gate, and be counted twice. */
EXPORT ncclResult_t ncclBcast(void *buffer, size_t size, ncclDataType_t type, int root,
                              ncclComm_t comm, cudaStream_t stream) {
    return ncclBroadcast(buffer, buffer, size, type, root, comm, stream);
}

EXPORT ncclResult_t ncclGroupStart(void) {
    enter(COUNTED);
    return REAL(ncclGroupStart);
}

EXPORT ncclResult_t ncclGroupEnd(void) {
    return leave(REAL(ncclGroupEnd));
}

EXPORT ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
    prepare(0);
    return REAL(ncclGetUniqueId, id);
}

static void create(ncclComm_t *comm, int size, int rank, const ncclUniqueId *ids, int id_count) {
    prepare(size);
    enter(CREATES_OR_DESTROYS);
    if (ids && id_count > 0)
        add_communicator(hash(0, ids, id_count * sizeof *ids), rank, size, size, comm);
}

EXPORT ncclResult_t ncclCommInitRank(ncclComm_t *comm, int size, ncclUniqueId id, int rank) {
    create(comm, size, rank, &id, 1);
    return leave(REAL(ncclCommInitRank, comm, size, id, rank));
}

EXPORT ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int size, ncclUniqueId id, int rank,
                                           ncclConfig_t *config) {
    create(comm, size, rank, &id, 1);
    return leave(REAL(ncclCommInitRankConfig, comm, size, id, rank, config));
}

EXPORT ncclResult_t ncclCommInitRankScalable(ncclComm_t *comm, int size, int rank, int id_count,
                                             ncclUniqueId *ids, ncclConfig_t *config) {
    create(comm, size, rank, ids, id_count);
    return leave(REAL(ncclCommInitRankScalable, comm, size, rank, id_count, ids, config));
}

EXPORT ncclResult_t ncclCommInitAll(ncclComm_t *comms, int size, const int *devices) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    create(comms, size, 0, NULL, 0);
    for (int rank = 0; comms && rank < size; rank++)
        add_communicator(hash(getpid(), &now, sizeof now), rank, size, size, comms + rank);
    return leave(REAL(ncclCommInitAll, comms, size, devices));
}

/* It is a collective of the parent, whose count so tells one split from another. */
EXPORT ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t *made,
                                  ncclConfig_t *config) {
    struct communicator *parent = count(comm, COLLECTIVES, NULL);
    if (parent && color != NCCL_SPLIT_NOCOLOR) {
        uint64_t origin[] = {parent->counts[COLLECTIVES], color};
        add_communicator(hash(parent->name, origin, sizeof origin), parent->rank, 0, parent->room, made);
    }
    return leave(REAL(ncclCommSplit, comm, color, key, made, config));
}

EXPORT ncclResult_t ncclCommFinalize(ncclComm_t comm) {
    enter(CREATES_OR_DESTROYS);
    return leave(REAL(ncclCommFinalize, comm));
}

EXPORT ncclResult_t ncclCommDestroy(ncclComm_t comm) {
    enter(CREATES_OR_DESTROYS);
    end_communicator(comm);
    return leave(REAL(ncclCommDestroy, comm));
}

/* Watchdogs call these two. */
EXPORT ncclResult_t ncclCommAbort(ncclComm_t comm) {
    enter(NEVER_HELD);
    end_communicator(comm);
    return leave(REAL(ncclCommAbort, comm));
}

EXPORT ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *state) {
    ncclResult_t result = REAL(ncclCommGetAsyncError, comm, state);
    settle();
    return result;
}

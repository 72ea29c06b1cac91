/* libnccl.so.2. A call returns at once, and its work finishes on the stream, over TCP, only when
 * every peer has made its call. It sums floats, and copies anything. */
#include "standin.h"
#include "stream.h"
#include "types.h"

#include <fcntl.h>
#include <ifaddrs.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/un.h>
#include <unistd.h>

enum { MOST_RANKS = 16, RAS_PORT = 28028 };
typedef struct sockaddr_in Address;
typedef struct { int rank, size, color, key; Address address; } Card;
typedef struct { size_t size; unsigned magic, version; int blocking; } Config;

/* `to` carries this rank's data, and back comes a byte for each receive. `from` is the reverse. */
struct ncclComm {
    int rank, size, listener, proxy, to[MOST_RANKS], from[MOST_RANKS];
    _Atomic bool in_progress;
    bool shares, suspended;
    Card cards[MOST_RANKS];
    Address root;
    ncclComm_t parent, *where;
};

#ifndef NCCL_H_
typedef void *ncclWindow_t;
#endif

int cuCtxSynchronize(void);
static __thread Kernel *group;
static __thread int depth;

static bool is_set(const char *name, const char *value) {
    return getenv(name) && !strcmp(getenv(name), value);
}

#define MUST(condition) ((condition) ? (void)0 : (perror("NCCL: " #condition), _exit(6)))

/* It keeps its first address, and prefers the node's own. */
static int listen_at(Address *address) {
    static Address first;
    const char *wanted = getenv("NCCL_SOCKET_IFNAME");
    struct ifaddrs *each;
    for (getifaddrs(&each); each && !first.sin_family; each = each->ifa_next)
        if (each->ifa_addr && each->ifa_addr->sa_family == AF_INET &&
            (wanted ? !strcmp(each->ifa_name, wanted + (*wanted == '='))
                    : strcmp(each->ifa_name, "lo")))
            first = *(Address *)each->ifa_addr;
    if (!first.sin_family)
        first = (Address){AF_INET, 0, {htonl(INADDR_LOOPBACK)}};
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    MUST(!bind(fd, (void *)&first, sizeof first) && !listen(fd, MOST_RANKS));
    getsockname(fd, (void *)address, &(socklen_t){sizeof *address});
    return fd;
}

static int prompt(int fd) {
    MUST(!setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)));
    return fd;
}

static int connected(Address address) {
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    MUST(!connect(fd, (void *)&address, sizeof address));
    return prompt(fd);
}

static void move_now(int fd, bool sends, void *bytes, size_t size) {
    Kernel *kernel = calloc(1, sizeof *kernel);
    add_transfer(kernel, fd, sends, bytes, size);
    run(kernel);
}

static void in_background(void *(*function)(void *), void *argument) {
    pthread_t thread;
    MUST(!pthread_create(&thread, NULL, function, argument) && !pthread_detach(thread));
}

static void *introduce(void *listener) {
    Card cards[MOST_RANKS], card = {.size = 1};
    int links[MOST_RANKS];
    for (int n = 0; n < card.size; cards[card.rank] = card, n++)
        move_now(links[n] = accept((long)listener, NULL, NULL), false, &card, sizeof card);
    for (int n = 0; n < card.size; close(links[n++]))
        move_now(links[n], true, cards, sizeof cards);
    close((long)listener);
    return NULL;
}

EXPORT ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
    MUST(getrandom(id, sizeof *id, 0) > 0);
    in_background(introduce, (void *)(long)listen_at((Address *)id));
    return ncclSuccess;
}

EXPORT ncclResult_t ncclGetVersion(int *version) {
    *version = getenv("STANDIN_NCCL") ? atoi(getenv("STANDIN_NCCL")) : 22809;
    return ncclSuccess;
}

static void leave_traces(ncclComm_t comm) {
    static _Atomic int made;
    struct sockaddr_un name = {AF_UNIX};
    sprintf(name.sun_path + 1, "/tmp/nccl-socket-%d-%x%x", comm->rank, getpid(), comm->cards[comm->rank].address.sin_port);
    comm->proxy = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    MUST(!bind(comm->proxy, (void *)&name, sizeof name));
    if ((comm->shares = comm->size > 1 && !is_set("NCCL_P2P_DISABLE", "1")))
        standin_share(1);
    if (made++)
        return;
    if (!is_set("NCCL_IB_DISABLE", "1"))
        open("/dev/infiniband/uverbs0", O_RDWR | O_CLOEXEC);
    if (!is_set("NCCL_RAS_ENABLE", "0")) {
        int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
        setsockopt(fd, SOL_SOCKET, SO_REUSEPORT, &(int){1}, sizeof(int));
        Address local = {AF_INET, htons(RAS_PORT), {htonl(INADDR_LOOPBACK)}};
        MUST(!bind(fd, (void *)&local, sizeof local) && !listen(fd, 1));
    }
}

static void connect_all(ncclComm_t comm) {
    for (int peer = 0; peer < comm->size; peer++)
        move_now(comm->to[peer] = connected(comm->cards[peer].address), true, &comm->rank, sizeof(int));
    for (int n = 0, peer; n < comm->size; n++) {
        int fd = prompt(accept4(comm->listener, NULL, NULL, SOCK_CLOEXEC));
        move_now(fd, false, &peer, sizeof peer);
        comm->from[peer] = fd;
    }
    leave_traces(comm);
}

static void *join(void *argument) {
    ncclComm_t comm = argument;
    Card own = {comm->rank, comm->size};
    comm->listener = listen_at(&own.address);
    int root = connected(comm->root);
    move_now(root, true, &own, sizeof own);
    move_now(root, false, comm->cards, sizeof comm->cards);
    close(root);
    connect_all(comm);
    comm->in_progress = false;
    return NULL;
}

static ncclResult_t create(void *(*work)(void *), ncclComm_t comm, ncclConfig_t *config) {
    if (!config || ((Config *)config)->blocking)
        return work(comm), ncclSuccess;
    in_background(work, comm);
    return ncclInProgress;
}

static ncclResult_t init(ncclComm_t *made, int size, ncclUniqueId id, int rank, ncclConfig_t *config) {
    *made = malloc(sizeof **made);
    **made = (struct ncclComm){rank, size, .in_progress = true, .root = *(Address *)&id};
    return create(join, *made, config);
}

EXPORT ncclResult_t ncclCommInitRank(ncclComm_t *made, int size, ncclUniqueId id, int rank) {
    return init(made, size, id, rank, NULL);
}

EXPORT ncclResult_t ncclCommInitRankConfig(ncclComm_t *made, int size, ncclUniqueId id, int rank,
                                           ncclConfig_t *config) {
    return init(made, size, id, rank, config);
}

/* Each rank's `size` bytes go to every rank, which lays them side by side. */
static Kernel *gather(Kernel *kernel, ncclComm_t comm, const void *from, void *to, size_t size) {
    MUST(!comm->suspended && !comm->in_progress);
    for (int peer = 0; peer < comm->size; peer++) {
        add_transfer(kernel, comm->to[peer], true, from, size);
        add_transfer(kernel, comm->from[peer], false, (char *)to + peer * size, size);
    }
    return kernel;
}

static void gather_now(ncclComm_t comm, const void *from, void *to, size_t size) {
    cuCtxSynchronize();
    run(gather(calloc(1, sizeof(Kernel)), comm, from, to, size));
}

static void *split(void *argument) {
    ncclComm_t comm = argument, parent = comm->parent;
    Card own = comm->cards[0], cards[MOST_RANKS];
    comm->listener = listen_at(&own.address);
    gather_now(parent, &own, cards, sizeof own);
    for (int n = 0; n < parent->size && own.color != NCCL_SPLIT_NOCOLOR; n++) {
        int rank = 0;
        for (int other = 0; other < parent->size; other++)
            rank += cards[other].color == own.color && cards[other].key * MOST_RANKS + other < cards[n].key * MOST_RANKS + n;
        if (cards[n].color == own.color)
            comm->cards[rank] = cards[n], comm->size++;
        if (n == parent->rank)
            comm->rank = rank;
    }
    if (comm->size)
        connect_all(comm), __atomic_store_n(comm->where, comm, __ATOMIC_SEQ_CST);
    return NULL;
}

EXPORT ncclResult_t ncclCommSplit(ncclComm_t parent, int color, int key, ncclComm_t *made,
                                  ncclConfig_t *config) {
    ncclComm_t comm = malloc(sizeof *comm);
    *comm = (struct ncclComm){.parent = parent, .where = made, .cards = {{.color = color, .key = key}}};
    *made = NULL;
    return create(split, comm, config);
}

EXPORT ncclResult_t ncclCommDestroy(ncclComm_t comm) {
    cuCtxSynchronize();
    for (int peer = 0; peer < comm->size; peer++)
        close(comm->to[peer]), close(comm->from[peer]);
    close(comm->listener), close(comm->proxy);
    standin_share(-comm->shares);
    free(comm);
    return ncclSuccess;
}

EXPORT ncclResult_t ncclCommCount(ncclComm_t comm, int *size) {
    ncclResult_t state; /* As the real one, it asks itself through the loader. */
    ncclCommGetAsyncError(comm, &state);
    return *size = comm->size, state;
}

EXPORT ncclResult_t ncclCommUserRank(ncclComm_t comm, int *rank) {
    return *rank = comm->rank, ncclSuccess;
}

EXPORT ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *state) {
    return *state = comm->in_progress ? ncclInProgress : ncclSuccess, ncclSuccess;
}

static ncclResult_t set_suspended(ncclComm_t comm, bool suspended, const char *call) {
    char all[MOST_RANKS];
    int result;
    if (fault(call, getpid(), "error", &result))
        return result;
    MUST(comm->suspended != suspended);
    comm->suspended = false;
    gather_now(comm, "", all, 1);
    comm->suspended = suspended;
    if (comm->shares && is_set("NCCL_CUMEM_ENABLE", "1"))
        standin_share(suspended ? -1 : 1);
    note(call, getpid(), 0);
    return ncclSuccess;
}

EXPORT ncclResult_t ncclCommSuspend(ncclComm_t comm, int flags) {
    return set_suspended(comm, true, "suspend");
}

EXPORT ncclResult_t ncclCommResume(ncclComm_t comm) {
    return set_suspended(comm, false, "resume");
}

static Kernel *begin(void) {
    if (!depth++)
        group = calloc(1, sizeof *group);
    return group;
}

static ncclResult_t end(void) {
    if (!--depth)
        (group->transfers ? launch : run)(group);
    return ncclSuccess;
}

EXPORT ncclResult_t ncclGroupStart(void) {
    return begin(), ncclSuccess;
}

EXPORT ncclResult_t ncclGroupEnd(void) {
    return end();
}

static size_t bytes_of(size_t count, ncclDataType_t type) {
    return count * (int[]){1, 1, 4, 4, 8, 8, 2, 4, 8, 2}[type];
}

typedef struct { char *to; size_t size; int ranks, root; char all[]; } Gathered;

static void finish(void *argument) {
    Gathered *got = argument;
    if (got->root >= 0)
        memcpy(got->to, got->all + got->root * got->size, got->size);
    for (size_t at = 0; got->root < 0 && at < got->size; at += sizeof(float)) {
        float sum = 0;
        for (int rank = 0; rank < got->ranks; rank++)
            sum += *(float *)(got->all + rank * got->size + at);
        *(float *)(got->to + at) = sum;
    }
    free(got);
}

static ncclResult_t combine(const void *from, void *to, size_t size, int root, ncclComm_t comm) {
    Gathered *got = malloc(sizeof *got + comm->size * size);
    *got = (Gathered){to, size, comm->size, root};
    add_ending(gather(begin(), comm, from, got->all, size), finish, got);
    return end();
}

EXPORT ncclResult_t ncclAllReduce(const void *from, void *to, size_t count, ncclDataType_t type,
                                  ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
    return combine(from, to, bytes_of(count, type), -1, comm);
}

EXPORT ncclResult_t ncclBroadcast(const void *from, void *to, size_t count, ncclDataType_t type,
                                  int root, ncclComm_t comm, cudaStream_t stream) {
    return combine(from, to, bytes_of(count, type), root, comm);
}

EXPORT ncclResult_t ncclAllGather(const void *from, void *to, size_t count, ncclDataType_t type,
                                  ncclComm_t comm, cudaStream_t stream) {
    gather(begin(), comm, from, to, bytes_of(count, type));
    return end();
}

static ncclResult_t pass(int fd, bool sends, const void *bytes, size_t size, ncclComm_t comm) {
    static char ready;
    MUST(!comm->suspended);
    add_transfer(begin(), fd, sends, bytes, size);
    add_transfer(group, fd, !sends, &ready, 1);
    return end();
}

EXPORT ncclResult_t ncclSend(const void *from, size_t count, ncclDataType_t type, int peer,
                             ncclComm_t comm, cudaStream_t stream) {
    return pass(comm->to[peer], true, from, bytes_of(count, type), comm);
}

EXPORT ncclResult_t ncclRecv(void *to, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                             cudaStream_t stream) {
    return pass(comm->from[peer], false, to, bytes_of(count, type), comm);
}

EXPORT ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void *buffer, size_t size, ncclWindow_t *window, int flags) {
    return ncclSuccess;
}

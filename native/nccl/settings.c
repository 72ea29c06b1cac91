/* Setting NCCL up so that it holds nothing that cannot be saved.
 *
 * It is done at the first call, since only then is it known whether the process has peers, and
 * which NCCL it has. Without `--nccl`, a process that may have peers is left as it is. */
#include "gate.h"

#include <arpa/inet.h>
#include <net/if.h>
#include <stdlib.h>
#include <string.h>

enum { FIRST_TO_SUSPEND = 22907, MOST_DESCRIPTORS = 4096 };
#define PARTS_INTERFACE "job0"

typedef const char *Settings[][2];

static Settings ALWAYS = {
    {"NCCL_RAS_ENABLE", "0"}, /* It would share a port with other jobs. */
    {"NCCL_IB_DISABLE", "1"},       {"NCCL_NET_PLUGIN", "none"}, {"NCCL_NET", "Socket"},
    {"NCCL_CUMEM_HOST_ENABLE", "0"}, {"NCCL_NVLS_ENABLE", "0"},   {0},
};
static Settings WITH_PEERS = {
    {"NCCL_SHM_DISABLE", "1"},    {"NCCL_PXN_DISABLE", "1"},    {"NCCL_MNNVL_ENABLE", "0"},
    {"NCCL_LOCAL_REGISTER", "0"}, {"NCCL_COMM_SPLIT_SHARE_RESOURCES", "0"}, {0},
};

static int number(const char *name) {
    const char *text = getenv(name);
    return text ? atoi(text) : 0;
}

static void set(Settings settings) {
    for (; **settings; settings++)
        setenv(settings[0][0], settings[0][1], true);
}

static bool agree(Settings settings) {
    for (; **settings; settings++)
        if (getenv(settings[0][0]) && strcmp(getenv(settings[0][0]), settings[0][1]))
            return false;
    return true;
}

/* As a rank does that has met the others, with no variable to tell of them. */
static bool is_connected_to_another_host(void) {
    for (int fd = 0; fd < MOST_DESCRIPTORS; fd++) {
        struct sockaddr_in6 own = {0}, peer = {0};
        if (getsockname(fd, (void *)&own, &(socklen_t){sizeof own}) == 0 &&
            getpeername(fd, (void *)&peer, &(socklen_t){sizeof peer}) == 0 &&
            (own.sin6_family == AF_INET || own.sin6_family == AF_INET6)) {
            own.sin6_port = peer.sin6_port = 0;
            if (memcmp(&own, &peer, sizeof own))
                return true;
        }
    }
    return false;
}

static bool is_alone(int ranks) {
    if (ranks > 1 || number("WORLD_SIZE"))
        return ranks <= 1 && number("WORLD_SIZE") == 1;
    int (*count_gpus)(int *) = FOUND("cuDeviceGetCount", typeof(count_gpus)), gpus = 0;
    return count_gpus && count_gpus(&gpus) == 0 && gpus == 1 &&
           number("OMPI_COMM_WORLD_SIZE") <= 1 && number("PMI_SIZE") <= 1 &&
           number("SLURM_NTASKS") <= 1 && number("SLURM_JOB_NUM_NODES") <= 1 &&
           !is_connected_to_another_host();
}

static bool spans_nodes(void) {
    if (number("LOCAL_WORLD_SIZE"))
        return number("WORLD_SIZE") > number("LOCAL_WORLD_SIZE");
    return number("SLURM_JOB_NUM_NODES") > 1;
}

enum mode set_up_nccl(int ranks) {
    /* NCCL remembers its first address, so it must be one that the job has on any node. */
    bool has_parts = if_nametoindex(PARTS_INTERFACE);
    if (!number("_REPRISE_NCCL")) {
        Settings alone = {{"NCCL_SOCKET_IFNAME", "lo"}, {"NCCL_CUMEM_ENABLE", "0"}, {0}};
        if (!is_alone(ranks) || !agree(ALWAYS) || !agree(alone))
            return UNPREPARED;
        set(ALWAYS), set(alone);
        return ONE_RANK;
    }
    if (!has_parts && spans_nodes())
        return UNPREPARED;
    int version = 0;
    REAL(ncclGetVersion, &version);
    bool suspends = version >= FIRST_TO_SUSPEND && !number("NCCL_P2P_DISABLE");
    set(ALWAYS), set(WITH_PEERS);
    set((Settings){
        {"NCCL_SOCKET_IFNAME", has_parts ? "=" PARTS_INTERFACE : "lo"},
        {"NCCL_CUMEM_ENABLE", suspends ? "1" : "0"}, /* Only such memory can be suspended. */
        {suspends ? NULL : "NCCL_P2P_DISABLE", "1"},
        {0},
    });
    return suspends ? SUSPENDS : SOCKETS;
}

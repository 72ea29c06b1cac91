/* cuda-checkpoint, with the options of its --help and the messages that its users have quoted. */
#include "standin.h"

#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int cuInit(unsigned), cuCheckpointProcessGetState(int, int *);
int cuCheckpointProcessGetRestoreThreadId(int, int *);
int cuCheckpointProcessLock(int, void *), cuCheckpointProcessCheckpoint(int, void *);
int cuCheckpointProcessRestore(int, void *), cuCheckpointProcessUnlock(int, void *);

static const char *const MEANINGS[] = {
    [INVALID_VALUE] = "invalid argument",
    [OUT_OF_MEMORY] = "out of memory",
    [NOT_INITIALIZED] = "initialization error",
    [NO_DEVICE] = "no CUDA-capable device is detected",
    [OPERATING_SYSTEM] = "OS call failed or operation not supported on this OS",
    [ILLEGAL_STATE] = "the operation cannot be performed in the present state",
    [NOT_READY] = "device not ready",
    [NOT_SUPPORTED] = "operation not supported",
};

static const struct option OPTIONS[] = {
    {"get-state", 0, NULL, 's'}, {"get-restore-tid", 0, NULL, 'r'}, {"action", 1, NULL, 'a'},
    {"pid", 1, NULL, 'p'},       {"timeout", 1, NULL, 't'},         {"device-map", 1, NULL, 'd'},
    {0},
};

int main(int argc, char **argv) {
    static const char *const states[] = {"running", "locked", "checkpointed", "failed"};
    const char *action = "";
    int pid = 0, value, result;
    unsigned lock[16] = {0};
    Pair pairs[MAX_GPUS];
    struct { Pair *pairs; unsigned count, reserved[13]; } restore = {pairs};

    for (int option; (option = getopt_long(argc, argv, "p:t:d:", OPTIONS, NULL)) != -1;) {
        if (option == '?')
            return 2;
        action = option == 's' ? "state" : option == 'r' ? "thread" : option == 'a' ? optarg : action;
        pid = option == 'p' ? atoi(optarg) : pid;
        lock[0] = option == 't' ? (unsigned)atoi(optarg) : lock[0];
        for (char *pair; option == 'd' && (pair = strsep(&optarg, ",")); restore.count++)
            if (!parse_uuid(strsep(&pair, "="), &pairs[restore.count].old) || !pair ||
                !parse_uuid(pair, &pairs[restore.count].new))
                return 2;
    }
    if ((result = cuInit(0))) {
        fprintf(stderr, "Error initializing CUDA: \"%s\"\n", MEANINGS[result]);
        return 1;
    }
    if (!strcmp(action, "thread")) {
        if (!(result = cuCheckpointProcessGetRestoreThreadId(pid, &value)))
            printf("%d\n", value);
        if (result == NOT_INITIALIZED) {
            fprintf(stderr, "Could not find restore thread for process ID %d\n", pid);
            return 1;
        }
    } else if (!strcmp(action, "state")) {
        if (!(result = cuCheckpointProcessGetState(pid, &value)))
            puts(states[value]);
    } else {
        result = !strcmp(action, "lock")         ? cuCheckpointProcessLock(pid, lock)
                 : !strcmp(action, "checkpoint") ? cuCheckpointProcessCheckpoint(pid, NULL)
                 : !strcmp(action, "restore")    ? cuCheckpointProcessRestore(pid, &restore)
                 : !strcmp(action, "unlock")     ? cuCheckpointProcessUnlock(pid, NULL)
                                                 : INVALID_VALUE;
    }
    if (result)
        fprintf(stderr, "Could not %s on process ID %d: \"%s\"\n", action, pid, MEANINGS[result]);
    return result != SUCCESS;
}

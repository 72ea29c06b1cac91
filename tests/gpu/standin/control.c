/* The checkpoint calls. As with the real driver, the caller reaches a thread of the target through
 * /proc, and that thread does the work. So a frozen target hangs and a forked child is unknown. */
#include "standin.h"

#include <dirent.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/random.h>
#include <unistd.h>

#define THREAD_NAME "cuda%04x%04x"

typedef struct { unsigned timeout_ms; char reserved[60]; } LockArguments;
typedef struct { void **operation; char reserved[56]; } CheckpointArguments;
typedef struct { Pair *pairs; unsigned count, padding; void **operation; char reserved[40]; } RestoreArguments;

static int requests[2], answers[2];

static void *serve(void *unused) {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, NULL);
    Request request;
    while (read(requests[0], &request, sizeof request) == sizeof request) {
        Answer answer = {.tag = request.tag};
        answer.result = obey(&request, &answer);
        if (request.call == UNLOCK && fault("unlock", getpid(), "mute", NULL))
            continue;
        if (write(answers[1], &answer, sizeof answer) < 0)
            break;
    }
    return NULL;
}

void start_restore_thread(void) {
    pthread_t thread;
    char name[16];
    if (pipe2(requests, O_CLOEXEC) || pipe2(answers, O_CLOEXEC) ||
        pthread_create(&thread, NULL, serve, NULL))
        abort();
    snprintf(name, sizeof name, THREAD_NAME, requests[1], answers[0]);
    pthread_setname_np(thread, name);
}

static int find_thread(int pid, unsigned ends[2]) {
    char path[32], name[16];
    snprintf(path, sizeof path, "/proc/%d/task", pid);
    DIR *threads = opendir(path);
    int found = 0;
    for (struct dirent *entry; threads && !found && (entry = readdir(threads));) {
        process_name(atoi(entry->d_name), name);
        if (sscanf(name, THREAD_NAME, &ends[0], &ends[1]) == 2)
            found = atoi(entry->d_name);
    }
    if (threads)
        closedir(threads);
    return found;
}

static int open_end(int pid, unsigned fd, int flags) {
    char path[48];
    snprintf(path, sizeof path, "/proc/%d/fd/%u", pid, fd);
    return open(path, flags | O_CLOEXEC);
}

static int exchange(int pid, Request *request, Answer *whole) {
    unsigned ends[2];
    if (!find_thread(pid, ends))
        return NOT_INITIALIZED;
    int to = open_end(pid, ends[0], O_WRONLY), from = open_end(pid, ends[1], O_RDONLY);
    Answer answer = {.result = OPERATING_SYSTEM};
    if (getrandom(&request->tag, sizeof request->tag, 0) > 0 && flock(from, LOCK_EX) == 0 &&
        write(to, request, sizeof *request) > 0) {
        Answer next;
        /* Answers to callers that were killed come first. */
        while (answer.tag != request->tag && read(from, &next, sizeof next) == sizeof next)
            if (next.tag == request->tag || fault("answers", pid, "untagged", NULL))
                answer = next, answer.tag = request->tag;
    }
    close(to);
    close(from);
    if (whole)
        *whole = answer;
    return answer.result;
}

int call(const char *name, int pid, Request request, Answer *answer) {
    int result;
    wait_while_hung(name, pid);
    if (!fault(name, pid, "error", &result))
        result = exchange(pid, &request, answer);
    note(name, pid, result);
    return result;
}

static bool is_zero(const char *bytes, size_t size) {
    return !bytes || (!bytes[0] && !memcmp(bytes, bytes + 1, size - 1));
}

EXPORT int cuCheckpointProcessGetRestoreThreadId(int pid, int *tid) {
    unsigned ends[2];
    int result;
    wait_while_hung("thread", pid);
    if (fault("thread", pid, "error", &result))
        return result;
    *tid = find_thread(pid, ends);
    return *tid ? SUCCESS : NOT_INITIALIZED;
}

EXPORT int cuCheckpointProcessGetState(int pid, int *state) {
    Answer answer = {0};
    int result = call("state", pid, (Request){.call = STATE}, &answer);
    *state = answer.state;
    return result;
}

EXPORT int cuCheckpointProcessLock(int pid, LockArguments *arguments) {
    if (arguments && !is_zero(arguments->reserved, sizeof arguments->reserved))
        return INVALID_VALUE;
    Request request = {.call = LOCK, .timeout_ms = arguments ? arguments->timeout_ms : 0};
    return call("lock", pid, request, NULL);
}

EXPORT int cuCheckpointProcessCheckpoint(int pid, CheckpointArguments *arguments) {
    if (arguments && !is_zero(arguments->reserved, sizeof arguments->reserved))
        return INVALID_VALUE;
    if (arguments && arguments->operation)
        return begin_operation("checkpoint", pid, (Request){.call = EXPORT_MEMORY}, arguments->operation);
    return call("checkpoint", pid, (Request){.call = CHECKPOINT}, NULL);
}

EXPORT int cuCheckpointProcessRestore(int pid, RestoreArguments *arguments) {
    Request request = {.call = RESTORE};
    if (!initialized) /* The node has no persistence mode. */
        return NOT_INITIALIZED;
    if (arguments) {
        if (arguments->count > MAX_GPUS || !is_zero(arguments->reserved, sizeof arguments->reserved))
            return INVALID_VALUE;
        request.pair_count = arguments->count;
        memcpy(request.pairs, arguments->pairs, arguments->count * sizeof(Pair));
        if (arguments->operation)
            return request.call = IMPORT_MEMORY, begin_operation("restore", pid, request, arguments->operation);
    }
    return call("restore", pid, request, NULL);
}

EXPORT int cuCheckpointProcessUnlock(int pid, void *arguments) {
    if (!is_zero(arguments, 64))
        return INVALID_VALUE;
    return call("unlock", pid, (Request){.call = UNLOCK}, NULL);
}

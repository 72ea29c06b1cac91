/* Preloaded into `criu restore`, which lets the job's threads go one by one. The first may end its
 * process before the last is reached. CRIU would take that for a failure, and kill the job. */
#include <errno.h>
#include <stdbool.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { PEEK_TEXT = 1, PEEK_USER = 3, DETACH = 17 };

/* Or CRIU's children would look for it under a descriptor that they do not have. */
__attribute__((constructor)) static void stay_here(void) {
    unsetenv("LD_PRELOAD");
}

long ptrace(int request, pid_t thread, void *address, void *data) {
    static bool job_runs;
    bool peeks = request >= PEEK_TEXT && request <= PEEK_USER;
    long word, result = syscall(SYS_ptrace, request, thread, address, peeks ? &word : data);
    if (peeks && result == 0)
        return errno = 0, word;
    if (job_runs && result < 0 && errno == ESRCH)
        return errno = 0;
    job_runs |= request == DETACH && result == 0;
    return result;
}

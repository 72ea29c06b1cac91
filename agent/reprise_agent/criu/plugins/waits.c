/* A CRIU plugin that keeps a freeze from ending sleep, nanosleep and poll with EINTR.
 *
 * The kernel would resume those from a note of the time left, which CRIU can neither read nor
 * keep. So it lets them fail, also in a job that goes on, and programs that expect no signal wake
 * early or exit. Here the call is marked to be made again instead. That is exact if it has no
 * time-out, or if the kernel has written the time left over its request, as for sleep(3). Any other
 * wait begins anew, and so only a short one is marked: a long one might never end. */
#include <dirent.h>
#include <errno.h>
#include <stdbool.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/user.h>
#include <time.h>

#ifdef __x86_64__
#include "options.h"

enum { RESTART_UNLESS_HANDLED = -514, RESTART_FROM_NOTE = -516 };

static long to_number(char *text, int unused) {
    return atol(text);
}

static bool may_sleep_again(int thread, unsigned long request, unsigned long left, long most_ms) {
    if (request == left)
        return true;
    errno = 0;
    long seconds = ptrace(PTRACE_PEEKDATA, thread, request, NULL);
    long nanoseconds = ptrace(PTRACE_PEEKDATA, thread, request + sizeof(time_t), NULL);
    return !errno && 1e3 * seconds + nanoseconds / 1e6 <= most_ms;
}

static bool may_repeat(int thread, const struct user_regs_struct *call, long most_ms) {
    switch (call->orig_rax) {
    case SYS_poll: return (int)call->rdx <= most_ms;
    case SYS_nanosleep: return may_sleep_again(thread, call->rdi, call->rsi, most_ms);
    case SYS_clock_nanosleep: return may_sleep_again(thread, call->rdx, call->r10, most_ms);
    default: return false; /* A futex's callers expect to be woken for nothing. */
    }
}

/* For the tracer of the process. The worker calls it too, since it freezes CUDA processes first. */
void repeat_waits(int pid, long most_ms) {
    char path[32];
    snprintf(path, sizeof path, "/proc/%d/task", pid);
    DIR *threads = opendir(path);
    for (struct dirent *entry; threads && (entry = readdir(threads));) {
        struct user_regs_struct call;
        int thread = atoi(entry->d_name);
        if (thread && ptrace(PTRACE_GETREGS, thread, NULL, &call) == 0 &&
            (long)call.rax == RESTART_FROM_NOTE && may_repeat(thread, &call, most_ms)) {
            call.rax = RESTART_UNLESS_HANDLED;
            ptrace(PTRACE_SETREGS, thread, NULL, &call);
        }
    }
    if (threads)
        closedir(threads);
}

/* CRIU 4 calls this for each process once all are frozen, before it reads their registers. */
int cr_plugin_checkpoint_devices(int pid) {
    repeat_waits(pid, find_option("--external=waits[", to_number, 0));
    return -ENOTSUP; /* Other plugins get their turn. */
}

#else
void repeat_waits(int pid, long most_ms) {}
#endif

/* A CRIU plugin that keeps a freeze from ending a wait early, with EINTR.
 *
 * The kernel lets some calls fail at any stop. Others it resumes from a note of the time left,
 * which CRIU can neither read nor keep. Here each is marked to be made again instead.
 *
 * A wait with a time-out then begins anew, and under frequent checkpoints would never end. So the
 * first freeze stamps the time on the call, and one that finds its time-out past ends it as the
 * kernel would. The stamp is in the upper half of an `int` argument's register, which the kernel
 * ignores and the next call overwrites, and it travels with the image. */
#include <dirent.h>
#include <errno.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ptrace.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/user.h>
#include <time.h>
#include <unistd.h>

#ifdef __x86_64__
enum { RESTART_UNLESS_HANDLED = -514, RESTART_FROM_NOTE = -516 };
enum { PIDFD_OPEN = 434, PIDFD_GETFD = 438, EPOLL_PWAIT2 = 441, IO_PGETEVENTS = 333 };
enum { FUTEX_COMMAND = 0x7f, FUTEX_WAIT_BITSET = 9, RED_ZONE = 128 };
enum { STAMPED = 0xa7, SECONDS = 0xffffff };
static const double EXACT = -1; /* It has no time-out, or one that a new call does not extend. */

typedef unsigned long long word;

struct wait {
    double seconds;
    long result;    /* At its time-out. */
    word *number;   /* An `int` argument, or else */
    word *time_out; /* the one that points to its timespec. */
};

static word peek(int thread, word address) {
    return ptrace(PTRACE_PEEKDATA, thread, address, NULL);
}

static double of_timespec(int thread, word address) {
    return address ? peek(thread, address) + peek(thread, address + 8) / 1e9 : EXACT;
}

static double of_milliseconds(int count) {
    return count < 0 ? EXACT : count / 1e3;
}

static bool on_socket(int pid, struct user_regs_struct *call, int option, struct wait *wait) {
    struct timeval set = {0};
    int process = syscall(PIDFD_OPEN, pid, 0);
    int copy = syscall(PIDFD_GETFD, process, (int)call->rdi, 0);
    bool other = copy >= 0 && getsockopt(copy, SOL_SOCKET, option, &set, &(socklen_t){sizeof set});
    close(copy), close(process);
    double seconds = set.tv_sec + set.tv_usec / 1e6;
    *wait = (struct wait){seconds ? seconds : EXACT, -EAGAIN, &call->rdi};
    return !other;
}

static bool is_wait(int pid, int thread, struct user_regs_struct *call, struct wait *wait) {
    word *a = &call->rdi, *b = &call->rsi, *c = &call->rdx, *d = &call->r10;
    switch (call->orig_rax) {
    case SYS_poll: *wait = (struct wait){of_milliseconds(*c), 0, c}; break;
    case SYS_epoll_wait:
    case SYS_epoll_pwait: *wait = (struct wait){of_milliseconds(*d), 0, a}; break;
    case EPOLL_PWAIT2: *wait = (struct wait){of_timespec(thread, *d), 0, a}; break;
    /* The kernel has written the time left over a request that is also the remainder. */
    case SYS_nanosleep:
        *wait = (struct wait){*a == *b ? EXACT : of_timespec(thread, *a), 0, NULL, a};
        break;
    case SYS_clock_nanosleep: {
        bool of_cpu = (int)*a < 0 || (int)*a == CLOCK_PROCESS_CPUTIME_ID; /* No stamp tells that. */
        *wait = (struct wait){*c == *d || of_cpu ? EXACT : of_timespec(thread, *c), 0, a};
        break;
    }
    case SYS_rt_sigtimedwait: *wait = (struct wait){of_timespec(thread, *c), -EAGAIN, NULL, c}; break;
    case SYS_semop: *wait = (struct wait){EXACT}; break;
    case SYS_semtimedop: *wait = (struct wait){of_timespec(thread, *d), -EAGAIN, a}; break;
    case SYS_io_getevents:
    case IO_PGETEVENTS: *wait = (struct wait){of_timespec(thread, call->r8), 0, NULL, &call->r8}; break;
    case SYS_futex: {
        bool absolute = (*b & FUTEX_COMMAND) == FUTEX_WAIT_BITSET;
        *wait = (struct wait){absolute ? EXACT : of_timespec(thread, *d), -ETIMEDOUT, b};
        break;
    }
    case SYS_read: case SYS_readv: case SYS_recvfrom: case SYS_recvmsg: case SYS_recvmmsg:
    case SYS_accept: case SYS_accept4:
        return on_socket(pid, call, SO_RCVTIMEO, wait);
    case SYS_write: case SYS_writev: case SYS_sendto: case SYS_sendmsg: case SYS_sendmmsg:
        return on_socket(pid, call, SO_SNDTIMEO, wait);
    default: return false;
    }
    return true;
}

/* For a call without an `int`: its time-out moves below its stack, with the stamp behind it. A
 * signal's handler would write there, but that ends the call. */
static uint32_t stamp_on_stack(int thread, word stack, word *time_out, uint32_t fresh) {
    word place = (stack - RED_ZONE - 3 * sizeof(word)) & -sizeof(word);
    if (*time_out == place)
        return peek(thread, place + 16);
    if (!ptrace(PTRACE_POKEDATA, thread, place, peek(thread, *time_out)) &&
        !ptrace(PTRACE_POKEDATA, thread, place + 8, peek(thread, *time_out + 8)) &&
        !ptrace(PTRACE_POKEDATA, thread, place + 16, (word)fresh))
        *time_out = place;
    return fresh;
}

static bool is_over(int thread, word stack, const struct wait *wait, long now) {
    uint32_t stamp = (uint32_t)STAMPED << 24 | (now & SECONDS);
    if (wait->seconds == EXACT)
        return false;
    if (wait->time_out)
        stamp = stamp_on_stack(thread, stack, wait->time_out, stamp);
    else if (*wait->number >> 56 == STAMPED)
        stamp = *wait->number >> 32;
    else
        *wait->number = (word)stamp << 32 | (uint32_t)*wait->number;
    long waited = (now - stamp) & SECONDS; /* Rounding may have added nearly a second. */
    return waited < SECONDS - 60 && waited - 1 >= wait->seconds;
}

static long offset_of(const char *process) {
    char path[48];
    long seconds = 0, nanoseconds = 0;
    snprintf(path, sizeof path, "/proc/%s/timens_offsets", process);
    FILE *offsets = fopen(path, "re");
    if (offsets && fscanf(offsets, "%*s %ld %ld", &seconds, &nanoseconds) != 2)
        seconds = nanoseconds = 0;
    if (offsets)
        fclose(offsets);
    return seconds * 1000000000 + nanoseconds;
}

/* The job's own monotonic clock, which stands still in the queue. */
static long seconds_of(int pid) {
    char process[16];
    struct timespec own;
    snprintf(process, sizeof process, "%d", pid);
    clock_gettime(CLOCK_MONOTONIC, &own);
    long now = own.tv_sec * 1000000000 + own.tv_nsec - offset_of("self") + offset_of(process);
    return now / 1000000000;
}

/* After Ctrl-Z or a suspension, only the code says which call the kernel is resuming. */
static word resumed_call(int thread, const struct user_regs_struct *call) {
    word code = peek(thread, call->rip - 8) >> 8; /* mov $NUMBER, %eax; syscall */
    return (code & 0xffffffff0000ff) == 0x050f00000000b8 ? code >> 8 & 0xffff : call->orig_rax;
}

/* For the tracer of the process. The worker calls it too, since it freezes CUDA processes first. */
void repeat_waits(int pid) {
    char path[32];
    snprintf(path, sizeof path, "/proc/%d/task", pid);
    DIR *threads = opendir(path);
    long now = seconds_of(pid);
    for (struct dirent *entry; threads && (entry = readdir(threads));) {
        struct user_regs_struct call;
        struct wait wait;
        int thread = atoi(entry->d_name);
        if (!thread || ptrace(PTRACE_GETREGS, thread, NULL, &call) < 0 ||
            ((long)call.rax != RESTART_FROM_NOTE && (long)call.rax != -EINTR))
            continue;
        if (call.orig_rax == SYS_restart_syscall)
            call.orig_rax = resumed_call(thread, &call);
        if (is_wait(pid, thread, &call, &wait)) {
            call.rax = is_over(thread, call.rsp, &wait, now) ? wait.result : RESTART_UNLESS_HANDLED;
            ptrace(PTRACE_SETREGS, thread, NULL, &call);
        }
    }
    if (threads)
        closedir(threads);
}

/* CRIU 4 calls this for each process once all are frozen, before it reads their registers. */
int cr_plugin_checkpoint_devices(int pid) {
    repeat_waits(pid);
    return -ENOTSUP; /* Other plugins get their turn. */
}

#else
void repeat_waits(int pid) {}
#endif

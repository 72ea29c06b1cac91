/* The kernel counts a restored process's CPU time from zero. These add what it had used before.
 *
 * supplement/cpu_time.py finds the record by its mark and fills it in, so its layout never changes. */
#include "library.h"

#include <sys/resource.h>
#include <sys/times.h>
#include <time.h>

enum { SECOND = 1000000000, TICK = SECOND / 100 };

static volatile struct {
    char mark[16];
    int64_t pid; /* A child of `fork` begins at zero. */
    int64_t total, own[2], children[2]; /* Nanoseconds. The pairs are in user mode and the kernel. */
} earlier = {"reprise-cpu-time"};

int (*read_clock)(int clock, struct timespec *time);

static bool is_restored(void) {
    return earlier.pid && earlier.pid == CALL(SYS_getpid);
}

long clock_time(int clock, struct timespec *time) {
    enum { OWN_BY_ID = -6 }; /* What clock_getcpuclockid(0) gives. */
    long error = read_clock ? read_clock(clock, time) : CALL(SYS_clock_gettime, clock, time);
    if (!error && (clock == CLOCK_PROCESS_CPUTIME_ID || clock == OWN_BY_ID) && is_restored()) {
        int64_t sum = time->tv_nsec + earlier.total;
        time->tv_sec += sum / SECOND, time->tv_nsec = sum % SECOND;
    }
    return error;
}

static void add(struct timeval *time, int64_t nanoseconds) {
    int64_t sum = time->tv_usec + nanoseconds / 1000;
    time->tv_sec += sum / 1000000, time->tv_usec = sum % 1000000;
}

long usage_of(int who, struct rusage *usage) {
    long error = CALL(SYS_getrusage, who, usage);
    if (!error && who != RUSAGE_THREAD && is_restored()) {
        volatile int64_t *used = who == RUSAGE_SELF ? earlier.own : earlier.children;
        add(&usage->ru_utime, used[0]), add(&usage->ru_stime, used[1]);
    }
    return error;
}

long ticks_of(struct tms *used) {
    long result = CALL(SYS_times, used);
    if (used && result != -EFAULT && is_restored()) {
        used->tms_utime += earlier.own[0] / TICK, used->tms_stime += earlier.own[1] / TICK;
        used->tms_cutime += earlier.children[0] / TICK;
        used->tms_cstime += earlier.children[1] / TICK;
    }
    return result;
}

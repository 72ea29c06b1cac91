/* Preloaded into each of a job's programs, to see a change before the kernel does.
 *
 * Its calls pass the job's seccomp filter, whose trap is slow and can be ended by a signal. */
#include "calls.h"
#include "library.h"

#include <linux/futex.h>
#include <signal.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

enum { LONG_WRITE = 256 << 10, GATE_SECONDS = 30 };

/* In the shim, which is neither frozen with the job nor in its PID namespace. */
static bool is_outsider;

bool peek(const struct change *change, void *into, long address, size_t size) {
    return address && __builtin_memcpy(into, (void *)address, size);
}

bool descriptor_state(const struct change *change, int *flags, int64_t *position) {
    *flags = CALL(SYS_fcntl, change->at.fd, F_GETFL);
    if (position && !(*flags & O_APPEND))
        *position = CALL(SYS_lseek, change->at.fd, 0, SEEK_CUR);
    return *flags >= 0;
}

static void stalled(void) {
    report_gap("the log", "its file system has stopped answering");
    give_up();
}

uint32_t perform(enum task_kind kind, int root) {
    if (LOAD(table->asked) != LOAD(table->served))
        return 0; /* It is still at the task that was given up. */
    table->task.kind = kind, table->task.root = root;
    uint32_t asked = ADD(table->asked, 1), progress = LOAD(table->progress);
    wake(&table->asked);
    for (int idle = 0; LOAD(table->served) != asked; progress = LOAD(table->progress)) {
        if (!wait_on(&table->served, asked - 1, 1000 * MILLISECOND))
            idle = progress == LOAD(table->progress) ? idle + 1 : 0;
        if (idle == STALL_SECONDS)
            return stalled(), 0;
    }
    return table->task.result;
}

/* With no signal handled until `leave`, which might jump out, or come back in. */
static bool enter(uint32_t thread, uint64_t *mask) {
    uint64_t all = ~0ULL;
    CALL(SYS_rt_sigprocmask, SIG_SETMASK, &all, mask, sizeof all);
    return take_lock(thread);
}

static void leave(const uint64_t *mask) {
    CALL(SYS_rt_sigprocmask, SIG_SETMASK, mask, NULL, sizeof *mask);
}

uint32_t own_thread(void) {
    return is_outsider ? OUTSIDER : CALL(SYS_gettid);
}

bool take_lock(uint32_t thread) {
    if (!is_given_up() && lock(thread, STALL_SECONDS))
        return true;
    if (!is_given_up())
        stalled();
    return false;
}

void tell_gap(const char *path, const char *why) {
    uint64_t mask;
    table->owned_lost = true;
    if (!LOAD(table->epoch))
        return;
    if (enter(own_thread(), &mask)) {
        if (table->current != LOAD(table->epoch))
            perform(SWITCH, 0);
        report_gap(path, why);
        perform(REPORT, 0);
        unlock();
    }
    leave(&mask);
}

/* A checkpoint closes the gate, so that no change is frozen between its record and its call. */
static void pass_gate(void) {
    for (int waits = 0; !is_outsider && LOAD(table->closed); waits++) {
        wait_on(&table->closed, 1, 2 * MILLISECOND);
        if (waits == GATE_SECONDS * 500)
            STORE(table->closed, 0); /* The worker has died. */
    }
}

static long raw(long number, const long *a) {
    long mark = (long)SEEN << 32;
    if (number == SYS_mmap)
        return call6(number, a[0], a[1], a[2], a[3], mark | (uint32_t)a[4], a[5]);
    return call6(number, a[0], a[1], a[2], a[3], a[4], mark | (uint32_t)a[5]);
}

/* For a call that may wait for long. As in libc, the thread can be cancelled in it. */
static long blocking(long number, const long *a) {
    int before;
    bool cancels = set_cancel_type && number != SYS_mmap && number != SYS_ioctl;
    if (cancels)
        set_cancel_type(1, &before);
    long result = raw(number, a);
    if (cancels)
        set_cancel_type(before, NULL);
    return result;
}

static void missed(void) {
    tell_gap("a file", "it was being changed at the moment of the checkpoint");
}

/* It changes one name, follows no link there, and moves no folder. */
static bool is_of_one_name(const struct change *change) {
    return change->kind == CREATE || (change->kind == REMOVE && !change->flags) ||
           (change->kind == OPEN && change->flags & O_CREAT && change->flags & O_EXCL);
}

/* Before the first checkpoint, only names in the shared scratch matter. A long write goes by the
 * gate all the same, so that the checkpoint does not fall in the middle of it. */
static bool needs_no_note(const struct change *change) {
    if (is_of_one_name(change))
        return is_unwatched(change->at);
    return change->kind != OPEN && change->kind < CREATE && change->length < LONG_WRITE &&
           !change->pieces;
}

static long unlogged(long number, const long *a, struct change *change, bool cancels) {
    long result = cancels ? blocking(number, a) : raw(number, a);
    if (LOAD(table->epoch) && !is_outsider && (is_of_one_name(change) || matters(change)))
        missed();
    return result;
}

/* The job's call must not fail for room that the log has taken. */
static bool make_room(struct change *change, long result) {
    if ((result != -ENOSPC && result != -EDQUOT) || (!change->entry && !change->created))
        return false;
    table->task.length = change->kind == WRITE ? change->length : 0;
    return perform(DROP, change->root);
}

/* Returns minus the error's number. */
long intercept(long number, const long *a, bool cancels) {
    struct change change;
    uint64_t mask;
    for (;;) {
        change = (struct change){0};
        if (!decode(number, a, &change))
            return cancels ? blocking(number, a) : raw(number, a);
        uint32_t epoch = LOAD(table->epoch);
        if (!epoch && needs_no_note(&change) && !LOAD(table->closed) && !LOAD(table->epoch))
            return unlogged(number, a, &change, cancels);
        if (!matters(&change))
            return cancels ? blocking(number, a) : raw(number, a);
        pass_gate();
        if (!enter(change.thread = own_thread(), &mask))
            return leave(&mask), raw(number, a);
        /* Counted first: the worker closes the gate, and then looks at the count. */
        ADD(table->in_flight, !is_outsider);
        if ((LOAD(table->closed) && !is_outsider) || LOAD(table->epoch) != epoch) {
            ADD(table->in_flight, -!is_outsider);
            unlock(), leave(&mask);
            continue;
        }
        before(&change);
        unlock();
        long result = raw(number, a);
        bool late = LOAD(table->epoch) != epoch, again = false;
        if (has_sequel(&change, result) && take_lock(change.thread)) {
            after(&change, result, true);
            again = !late && make_room(&change, result);
            unlock();
        }
        if (!late)
            ADD(table->in_flight, -!is_outsider);
        leave(&mask);
        if (late && !is_outsider)
            missed();
        if (!again)
            return result;
    }
}

bool map_table(const char *path) {
    int fd = CALL(SYS_open, path, O_RDWR | O_CLOEXEC);
    struct status status;
    long at = -1;
    if (fd >= 0 && !look(fd, NULL, 0, &status) && status.size == sizeof *table)
        at = raw(SYS_mmap, (long[6]){0, sizeof *table, PROT_READ | PROT_WRITE, MAP_SHARED, fd});
    if (fd >= 0)
        CALL(SYS_close, fd);
    if (at < 0 || ((struct table *)at)->magic != TABLE_MAGIC)
        return false;
    table = (struct table *)at;
    return true;
}

/* The shim writes the job's output, and so notes it too. */
EXPORTED bool reprise_attach(const char *path) {
    struct table *former = table;
    is_outsider = true;
    if (!map_table(path))
        return false;
    if (former)
        CALL(SYS_munmap, former, sizeof *table);
    return true;
}

EXPORTED long reprise_write(int fd, const void *data, long size) {
    return intercept(SYS_write, (long[6]){fd, (long)data, size}, false);
}

/* The compiler calls these. */
void *memcpy(void *into, const void *from, size_t size) {
    void *at = into;
    __asm__ volatile("rep movsb" : "+D"(at), "+S"(from), "+c"(size) : : "memory");
    return into;
}

void *memset(void *into, int byte, size_t size) {
    void *at = into;
    __asm__ volatile("rep stosb" : "+D"(at), "+c"(size) : "a"(byte) : "memory");
    return into;
}

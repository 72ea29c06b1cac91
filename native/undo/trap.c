/* The calls that the seccomp filter hands over. Each goes on unchanged once it is recorded. */
#include "recorder.h"

#include <linux/audit.h>
#include <linux/seccomp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/uio.h>
#include <unistd.h>

bool peek(const struct change *change, void *into, long address, size_t size) {
    struct iovec here = {into, size}, there = {(void *)address, size};
    ssize_t count = process_vm_readv(change->thread, &here, 1, &there, 1, 0);
    if (count < 0 && errno == EPERM) { /* Some runtimes' seccomp profiles deny that call. */
        char path[32];
        sprintf(path, "/proc/%d/mem", change->thread);
        int memory = open(path, O_RDONLY | O_CLOEXEC);
        if (memory >= 0)
            count = pread(memory, into, size, address), close(memory);
    }
    return count == (ssize_t)size;
}

bool descriptor_state(const struct change *change, int *flags, int64_t *position) {
    char text[128] = "";
    long long at;
    sprintf(text, "/proc/%d/fdinfo/%d", change->thread, change->own_fd);
    int file = open(text, O_RDONLY | O_CLOEXEC);
    bool known = read(file, text, sizeof text - 1) > 0 &&
                 sscanf(text, "pos: %lld flags: %o", &at, flags) == 2;
    close(file);
    if (known && position)
        *position = at;
    return known;
}

/* These mean another file to each process. */
static void translate(int thread, char *path) {
    static const char *const NAMES[][2] = {
        {"/proc/self/", ""},     {"/proc/thread-self/", ""}, {"/dev/fd/", "fd/"},
        {"/dev/stdout", "fd/1"}, {"/dev/stderr", "fd/2"},
    };
    char rest[PATH_BYTES];
    for (size_t n = 0; n < sizeof NAMES / sizeof *NAMES; n++)
        if (begins_with(path, NAMES[n][0])) {
            strcpy(rest, path + strlen(NAMES[n][0]));
            snprintf(path, PATH_BYTES, "/proc/%d/%s%s", thread, NAMES[n][1], rest);
            return;
        }
}

/* From the caller's descriptor and address to ours. */
static bool adopt(const struct change *change, struct target *target, char *path) {
    long address = (long)target->path;
    int theirs = target->fd;
    target->fd = -1;
    for (size_t size = 0, step; address; size += step) {
        step = PATH_BYTES - (address + size) % PATH_BYTES; /* The next page may not be there. */
        step = step < PATH_BYTES - size ? step : PATH_BYTES - size;
        if (!step || !peek(change, path + size, address + size, step))
            return false;
        if (memchr(path + size, '\0', step)) {
            translate(change->thread, path);
            target->path = path;
            break;
        }
    }
    char link[64];
    if (theirs == AT_FDCWD || (address && *path == '/'))
        sprintf(link, "/proc/%d/cwd", change->thread);
    else
        sprintf(link, "/proc/%d/fd/%d", change->thread, theirs);
    return (target->fd = open(link, O_PATH | O_CLOEXEC)) >= 0 &&
           leave_container(change->thread, target, path);
}

static void unseen(int thread, const char *why) {
    char link[64], program[FOLDER_BYTES] = "a process";
    table->owned_lost = true;
    if (!LOAD(table->epoch) || !lock(RECORDER, STALL_SECONDS))
        return;
    sprintf(link, "/proc/%d/exe", thread);
    ssize_t size = readlink(link, program, sizeof program - 1);
    program[size > 0 ? size : (ssize_t)strlen(program)] = '\0';
    if (table->current != LOAD(table->epoch))
        perform(SWITCH, 0);
    report_gap(program, why);
    report();
    unlock();
}

/* If a signal or a checkpoint has ended its wait, the call is made again or never. */
static bool still_waits(int listener, struct seccomp_notif *call) {
    return !ioctl(listener, SECCOMP_IOCTL_NOTIF_ID_VALID, &call->id);
}

static void record(int listener, struct seccomp_notif *call) {
    static char path[PATH_BYTES], other[PATH_BYTES];
    struct change change = {.thread = call->pid, .call = call->data.nr};
    if (call->data.arch != AUDIT_ARCH_X86_64)
        return unseen(call->pid, "it is a 32-bit program");
    if (!decode(call->data.nr, (long *)call->data.args, &change))
        return;
    if ((!LOAD(table->epoch) && change.kind != OPEN && change.kind < CREATE) || is_given_up())
        return;
    change.own_fd = change.at.fd;
    errno = 0;
    bool adopted = adopt(&change, &change.at, path);
    change.to.fd = change.kind == RENAME ? change.to.fd : -1;
    if (adopted && change.kind == RENAME)
        adopted = adopt(&change, &change.to, other);
    else if (change.kind == RENAME)
        change.to.fd = -1;
    /* One that is dying is closed to its user too. */
    if (!adopted && (errno == EPERM || errno == EACCES) && still_waits(listener, call))
        unseen(call->pid, "it hides its memory from its user");
    if (adopted && matters(&change) && lock(RECORDER, STALL_SECONDS)) {
        if (still_waits(listener, call))
            before(&change), after(&change, 0, false);
        unlock();
    }
    close(change.at.fd), close(change.to.fd);
}

/* The recorder sees a call begin, but not end. A file that it settled too early would later pass
 * for one that somebody else has changed. `found` is the file as it is now. */
bool has_returned(const struct trapped *call, const struct status *found) {
    enum { MOST_TICKS = 600 }; /* Of a thread that never sleeps, nothing else may tell. */
    bool changed = found->size != call->size || found->mtime != call->mtime;
    return !call->thread || (changed && found->size >= call->end) ||
           table->ticks - call->tick > MOST_TICKS;
}

/* It has ended, or sleeps in another call. */
bool has_moved_on(const struct trapped *call) {
    char text[32];
    int number;
    sprintf(text, "/proc/%u/syscall", call->thread);
    int file = open(text, O_RDONLY | O_CLOEXEC);
    if (file < 0)
        return errno == ENOENT;
    ssize_t size = read(file, text, sizeof text - 1);
    close(file);
    text[size > 0 ? size : 0] = '\0';
    return sscanf(text, "%d", &number) == 1 && number != (int)call->call;
}

/* Of one call that waits. */
void answer(int listener, bool records) {
    struct seccomp_notif call = {0};
    if (ioctl(listener, SECCOMP_IOCTL_NOTIF_RECV, &call) < 0)
        return;
    if (records)
        record(listener, &call);
    struct seccomp_notif_resp reply = {.id = call.id, .flags = SECCOMP_USER_NOTIF_FLAG_CONTINUE};
    ioctl(listener, SECCOMP_IOCTL_NOTIF_SEND, &reply);
}

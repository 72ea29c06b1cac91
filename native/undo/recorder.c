/* The recorder does for a job's processes what they cannot do themselves. It has their rights.
 *
 * It is an ancestor of theirs, since only one may read their memory under Yama, and is no part of a
 * checkpoint, which could not hold its listener. One thread takes tasks from the library, one takes
 * calls from the filter, and one writes what was deferred. */
#include "recorder.h"

#include "../native.h"

#include <linux/seccomp.h>
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

/* A job waits for syncs that guard no old data for at most this share of its time, and this long
 * at a stretch. Each is counted as at least a millisecond, which bounds the log's growth too. */
enum { SHARE = 200 };
static const long MOST_CREDIT = 50 * MILLISECOND, TICK = 50 * MILLISECOND;

static int listener = -1;
static bool is_over;

/* By a signal or by a tracer, which may itself be waiting to write. */
static bool is_stopped(uint32_t thread) {
    char text[128] = "";
    sprintf(text, "/proc/%u/stat", thread);
    int file = table->foreign_proc ? -1 : open(text, O_RDONLY | O_CLOEXEC);
    char *state = read(file, text, sizeof text - 1) > 0 ? strrchr(text, ')') : NULL;
    close(file);
    return state && (begins_with(state, ") t") || begins_with(state, ") T"));
}

/* Only its holder can finish what it has begun, so the job's other writers must do without it. */
static void await_lock(void) {
    while (!lock(RECORDER, 1)) {
        uint32_t holder = LOAD(table->lock);
        if (is_given_up() || LOAD(table->closed) || LOAD(table->asked) != LOAD(table->served) ||
            holder & OUTSIDER || !is_stopped(holder))
            continue;
        report();
        report_gap("a process", "it was stopped or traced while it wrote to the log");
        report();
        give_up();
    }
}

static void note_settled(struct entry *file) {
    struct record *record = add_note(file->root % MOST_ROOTS, SETTLED, file->id, NULL, NULL, 0);
    record->size = file->size, record->mtime = file->mtime;
    file->flags &= ~IS_CHANGING;
    file->flags |= PINNED;
}

/* Looks at the files that have been quiet for a tick, or with `all` at each. False if none waits.
 */
static bool look_at_unsettled(bool all) {
    bool waits = false;
    for (struct unsettled *slot = table->unsettled; slot < table->unsettled + MOST_UNSETTLED;
         slot++) {
        uint32_t index = slot->entry % MOST_ENTRIES, generation = table->generation;
        struct entry *file = &table->entries[index];
        uint32_t changes = file->changes;
        if (!index)
            continue;
        if (!all && (slot->changes != changes || file->busy)) {
            slot->changes = changes, waits = true;
            continue;
        }
        char path[FOLDER_BYTES];
        struct status status;
        struct trapped call = slot->trapped;
        snprintf(path, sizeof path, "%.*s", FOLDER_BYTES - 1, slot->path);
        if (!all) /* It has the file written back, which can take long. */
            unlock();
        bool moved_on = call.thread && has_moved_on(&call);
        bool same = !look(AT_FDCWD, path, AT_SYMLINK_NOFOLLOW, &status);
        if (!all)
            await_lock();
        if (generation != table->generation || changes != file->changes) {
            waits = true;
            continue;
        }
        bool ended = moved_on || !same || has_returned(&call, &status);
        if (!ended && !all) {
            waits = true;
            continue;
        }
        slot->entry = 0;
        if (same && ended && status.inode == file->key[1] && !file->busy && !(file->flags & IS_MAPPED)) {
            file->flags |= KNOWN;
            file->size = status.size, file->mtime = status.mtime;
            note_settled(file);
        }
    }
    return waits;
}

static bool settle(bool all) {
    uint32_t index = table->first_dirty % MOST_ENTRIES;
    for (table->first_dirty = 0; index && table->entries[index].flags & DIRTY;) {
        struct entry *file = &table->entries[index];
        file->flags &= ~DIRTY;
        if ((file->flags & (KNOWN | UNLOGGED)) == KNOWN)
            note_settled(file);
        index = file->next_dirty % MOST_ENTRIES;
    }
    return look_at_unsettled(all);
}

static void switch_stretch(void) {
    settle(true);
    close_logs();
    forget_entries();
    table->current = LOAD(table->epoch);
    table->credit = MOST_CREDIT;
    current = *stretch();
    /* The job can write to the table, so no string in it is sure to end. */
    current.name[sizeof current.name - 1] = current.job[sizeof current.job - 1] = '\0';
    current.home[FOLDER_BYTES - 1] = '\0';
    memset(current.known + sizeof current.known - 2, 0, 2);
    memset(current.ignored + sizeof current.ignored - 2, 0, 2);
}

static void flush(int root) {
    int64_t began = now(CLOCK_MONOTONIC);
    drain(root), sync_log(root);
    int64_t cost = now(CLOCK_MONOTONIC) - began;
    if (LOAD(table->credit) > 0)
        ADD(table->credit, cost > MILLISECOND ? -cost : -MILLISECOND);
}

uint32_t perform(enum task_kind kind, int root) {
    struct task task = table->task;
    task.path[PATH_BYTES - 1] = '\0';
    root = (unsigned)root % MOST_ROOTS;
    switch (kind) {
    case SWITCH: switch_stretch(); return 0;
    case FIND_ROOT: return find_root(task.path);
    case FLUSH: flush(root); return 0;
    case DRAIN: return drain(root);
    case KEEP: keep_blocks(root, &task); return 0;
    case LINK: return keep_link(root, &task);
    case READ_ANCHOR: keep_anchor(root, &task); return 0;
    case LIST: return keep_listing(root, task.path);
    case REPORT: report(); return 0;
    case SETTLE: return settle(true);
    case DROP:
        return drop_log(root, task.length > 1 << 20 ? task.length : 1 << 20,
                        "the log was dropped, to make room for the job");
    }
    return 0;
}

static void *take_tasks(void *unused) {
    for (;;) {
        uint32_t asked = LOAD(table->asked);
        if (asked == LOAD(table->served)) {
            wait_on(&table->asked, asked, 3600000 * MILLISECOND);
            continue;
        }
        table->task.result = perform(table->task.kind, table->task.root);
        STORE(table->served, asked);
        wake(&table->served);
    }
    return unused;
}

static void *take_calls(void *unused) {
    enum { SET_FLAGS = 0x40082104, SYNC_WAKE_UP = 1 };
    ioctl(listener, SET_FLAGS, SYNC_WAKE_UP); /* From Linux 6.6, it makes each trap far cheaper. */
    for (struct pollfd calls = {listener, POLLIN, 0};
         poll(&calls, 1, -1) < 0 || calls.revents & POLLIN;)
        answer(listener, !LOAD(is_over));
    return unused;
}

/* Under the lock. Returns a bit for each log that must be synced, and sets `awake` if more is due.
 */
static uint32_t tick(void) {
    uint32_t written = 0;
    table->ticks++;
    if (table->current != LOAD(table->epoch))
        switch_stretch();
    bool waits = settle(false);
    for (uint32_t index = 0; index < table->roots_used && index < MOST_ROOTS; index++) {
        struct root *root = &table->roots[index];
        if (root->deferring && !root->noted && LOAD(table->credit) > 0)
            add_note(index, CAUGHT_UP, 0, NULL, NULL, 0), root->deferring = false;
        written |= (uint32_t)drain(index) << index;
        waits |= root->deferring;
        root->noted = false;
    }
    STORE(table->awake, waits || table->first_dirty);
    return written;
}

static void *take_ticks(void *unused) {
    for (int64_t last = now(CLOCK_MONOTONIC);;) {
        wait_on(&table->awake, 0, 1000 * MILLISECOND);
        nanosleep(&(struct timespec){0, TICK}, NULL);
        int64_t time = now(CLOCK_MONOTONIC), earned = (time - last) / SHARE;
        ADD(table->credit, LOAD(table->credit) + earned > MOST_CREDIT ? 0 : earned);
        last = time;
        await_lock();
        uint32_t written = LOAD(is_over) ? 0 : tick();
        int files[MOST_ROOTS];
        for (int root = 0; root < MOST_ROOTS; root++)
            files[root] = written >> root & 1 ? duplicate_log(root) : -1;
        unlock();
        /* The job need not wait for these. Whoever syncs the log next hears of a failure. */
        for (int root = 0; root < MOST_ROOTS; root++)
            if (files[root] >= 0)
                fdatasync(files[root]), close(files[root]);
    }
    return unused;
}

static void map_table(int fd) {
    table = mmap(NULL, sizeof *table, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (table == MAP_FAILED)
        die("cannot map the table of the undo log");
}

/* Returns its descriptor. `file` names one for a job whose memory file CRIU could not save. */
int make_table(const char *file, char **watched, int count) {
    int fd = file ? open(file, O_RDWR | O_CREAT | O_EXCL | O_NOFOLLOW, 0600)
                  : memfd_create("reprise-undo", 0);
    /* A page for which the disk had no room would kill the job. */
    if (fd < 0 ||
        (file ? (errno = posix_fallocate(fd, 0, sizeof *table)) : ftruncate(fd, sizeof *table)))
        die("cannot make %s", file ? file : "the table of the undo log");
    map_table(fd);
    table->magic = TABLE_MAGIC;
    while (count--)
        watch(watched[count]);
    return fd;
}

/* Of a job that is yet to run. A table that comes from a checkpoint is given by its descriptor. */
void start_recording(int table_fd, int calls, pid_t init) {
    if (!table) {
        map_table(table_fd);
        size_t kept = offsetof(struct table, current);
        if (madvise((char *)table + kept, sizeof *table - kept, MADV_REMOVE) < 0)
            memset((char *)table + kept, 0, sizeof *table - kept);
        table->lock = table->closed = table->in_flight = 0;
        snprintf(table->init, sizeof table->init, "/proc/%d/fd/", init);
    }
    table->foreign_proc = atoi(table->init + strlen("/proc/")) != init;
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t crc = byte;
        for (int bit = 0; bit < 8; bit++)
            crc = crc >> 1 ^ (crc & 1 ? 0xedb88320 : 0);
        table->crc[byte] = crc;
    }
    umask(077);
    listener = calls;
    pthread_t thread;
    if ((errno = pthread_create(&thread, NULL, take_tasks, NULL)) ||
        (errno = pthread_create(&thread, NULL, take_ticks, NULL)) ||
        (listener >= 0 && (errno = pthread_create(&thread, NULL, take_calls, NULL))))
        die("cannot start the recorder");
}

/* The job has ended. What it has left in the background goes on without a log. */
void stop_recording(void) {
    if (!table)
        return;
    STORE(has_ended, true);
    /* A shim that was killed with the lock is the one holder whose death nobody can tell. */
    for (int waits = 0; LOAD(table->lock) == OUTSIDER; wait_on(&table->lock, OUTSIDER, MILLISECOND))
        if (LOAD(table->asked) == LOAD(table->served) && ++waits == 200)
            unlock();
    if (!lock(RECORDER, STALL_SECONDS))
        return;
    if (table->current)
        settle(true), close_logs();
    STORE(is_over, true);
    STORE(table->epoch, 0), table->current = 0;
    unlock();
}

/* Until no process is under the filter any more, whose calls would fail without a listener. */
void answer_to_the_end(int calls) {
    for (struct pollfd waiting = {calls, POLLIN, 0};
         poll(&waiting, 1, -1) < 0 || waiting.revents & POLLIN;)
        answer(calls, false);
}

/* The table's lock, its entries and its notes. */
#include "undo.h"

#include <linux/futex.h>
#include <time.h>

enum { LOOKS_PER_SECOND = 20 };

struct table *table;

/* False if it timed out. */
bool wait_on(uint32_t *word, uint32_t seen, long nanoseconds) {
    struct timespec limit = {nanoseconds / (1000 * MILLISECOND),
                             nanoseconds % (1000 * MILLISECOND)};
    return CALL(SYS_futex, word, FUTEX_WAIT, seen, &limit) != -ETIMEDOUT;
}

void wake(uint32_t *word) {
    CALL(SYS_futex, word, FUTEX_WAKE, INT32_MAX);
}

int64_t now(int clock) {
    struct timespec time;
    CALL(SYS_clock_gettime, clock, &time);
    return time.tv_sec * 1000 * MILLISECOND + time.tv_nsec;
}

/* A zombie has no program, and its parent may be the one who waits here. */
static bool is_dead(uint32_t thread) {
    char path[32], byte;
    append_text(append_number(append_text(path, path + 8, "/proc/"), thread), path + 32, "/exe");
    return CALL(SYS_kill, thread, 0) == -ESRCH ||
           (!table->foreign_proc && CALL(SYS_readlink, path, &byte, 1) == -ENOENT);
}

/* The job goes on unrecorded until its next checkpoint. The caller has reported the gap. */
void give_up(void) {
    table->owned_lost = true;
    STORE(table->given_up_in, LOAD(table->epoch) + 1);
}

bool is_given_up(void) {
    return LOAD(table->given_up_in) == LOAD(table->epoch) + 1;
}

/* `holder` is the caller's thread, with OUTSIDER if that is not the job's. A holder that was killed
 * leaves the table usable. False if the holder has made no progress for that long. */
bool lock(uint32_t holder, int seconds) {
    uint32_t progress = LOAD(table->progress);
    for (int idle = 0; idle < seconds * LOOKS_PER_SECOND;) {
        uint32_t seen = 0;
        if (__atomic_compare_exchange_n(&table->lock, &seen, holder, 0, __ATOMIC_SEQ_CST,
                                        __ATOMIC_SEQ_CST))
            return true;
        ADD(table->waiters, 1);
        bool woken = wait_on(&table->lock, seen, 1000 * MILLISECOND / LOOKS_PER_SECOND);
        ADD(table->waiters, -1);
        if (woken) {
            idle = 0;
            continue;
        }
        bool can_tell = holder != OUTSIDER && !(seen & OUTSIDER);
        if (can_tell && LOAD(table->asked) == LOAD(table->served) && is_dead(seen))
            __atomic_compare_exchange_n(&table->lock, &seen, 0, 0, __ATOMIC_SEQ_CST,
                                        __ATOMIC_SEQ_CST);
        else if (is_given_up())
            return false;
        idle = progress == LOAD(table->progress) ? idle + 1 : 0;
        progress = LOAD(table->progress);
    }
    return false;
}

void unlock(void) {
    STORE(table->lock, 0);
    if (LOAD(table->waiters))
        CALL(SYS_futex, &table->lock, FUTEX_WAKE, 1);
}

/* A NULL path means the descriptor, and then takes the kernel's word: asking a file server would
 * have the file written back first. */
long look(int fd, const char *path, int flags, struct status *status) {
    enum { BASIC = 0x7ff, BORN = 0x800, MOUNT = 0x1000 };
    struct time {
        int64_t seconds;
        uint32_t nanoseconds, unused;
    };
    struct {
        uint32_t mask, block_size;
        uint64_t attributes;
        uint32_t links, uid, gid;
        uint16_t mode, unused;
        uint64_t inode, size, blocks, attributes_mask;
        struct time accessed, born, changed, modified;
        uint32_t special[2], major, minor;
        uint64_t mount, rest[13];
    } found;
    flags |= path ? 0 : AT_EMPTY_PATH | DONT_SYNC;
    long error = CALL(SYS_statx, fd, path ? path : "", flags, BASIC | BORN | MOUNT, &found);
    status->mode = 0;
    if (error)
        return error;
    status->device = (uint64_t)found.major << 32 | found.minor;
    status->mount = found.mask & MOUNT ? found.mount : 0;
    status->inode = found.inode;
    status->born =
        found.mask & BORN ? (uint64_t)found.born.seconds << 30 ^ found.born.nanoseconds : 0;
    status->size = found.size;
    status->mtime =
        (uint64_t)found.modified.seconds * 1000 * MILLISECOND + found.modified.nanoseconds;
    status->mode = found.mode;
    status->links = found.links;
    return 0;
}

const struct stretch *stretch(void) {
    return &table->stretches[table->current & 1];
}

/* NULL if there is none, or no room for one. */
struct entry *find_entry(uint64_t first, uint64_t second, bool make) {
    uint32_t *bucket = &table->buckets[(first ^ second) * 0x9e3779b97f4a7c15 >> 48];
    for (uint32_t at = *bucket % MOST_ENTRIES; at; at = table->entries[at].next % MOST_ENTRIES)
        if (table->entries[at].key[0] == first && table->entries[at].key[1] == second)
            return &table->entries[at];
    if (!make || table->entries_used + 1 >= MOST_ENTRIES)
        return NULL;
    uint32_t at = ++table->entries_used % MOST_ENTRIES;
    table->entries[at] = (struct entry){.key = {first, second}, .next = *bucket};
    STORE(*bucket, at);
    return &table->entries[at];
}

/* Always safe: every file then looks as if the job had yet to touch it. */
void forget_entries(void) {
    table->generation++;
    for (int n = 0; table->entries_used && n < BUCKETS; n++)
        table->buckets[n] = 0;
    for (int n = 0; table->entries_used && n < MOST_UNSETTLED; n++)
        table->unsettled[n].entry = 0;
    table->entries_used = table->first_dirty = 0;
}

/* The caller fills the rest in. A `path` or `data` of the table's may not be the task's. */
struct record *add_note(int index, enum record_kind kind, uint32_t id, const char *path,
                        const void *data, size_t size) {
    struct root *root = &table->roots[(unsigned)index % MOST_ROOTS];
    size_t path_size = path ? length_of(path) % PATH_BYTES : 0;
    size_t whole = (sizeof(struct record) + path_size + size + 7) & ~7UL;
    if (root->used + whole > NOTES_BYTES)
        perform(DRAIN, index);
    uint32_t used = root->used + whole > NOTES_BYTES ? 0 : root->used; /* It stalled: a gap. */
    /* Logs are merged by these times, so those of one job on one node must not fall or tie. */
    int64_t time = now(CLOCK_REALTIME);
    table->last_time = time > table->last_time ? time : table->last_time + 1;
    struct record *record = (struct record *)(root->notes + used);
    *record = (struct record){kind, path_size, size, id, .time = table->last_time};
    __builtin_memcpy(record + 1, path ? path : "", path_size);
    __builtin_memcpy((char *)(record + 1) + path_size, size ? data : "", size);
    STORE(root->used, used + whole);
    return record;
}

void describe(struct record *record, const struct status *status) {
    record->mode = status->mode;
    record->inode = status->inode;
    record->size = status->size;
    record->mtime = status->mtime;
}

/* Only the first of a stretch, which is enough to have its restore refused. */
void report_gap(const char *path, const char *why) {
    uint32_t epoch = LOAD(table->epoch);
    if (!epoch || table->gap_in == epoch)
        return;
    table->gap_in = epoch;
    const char *end = table->report + sizeof table->report;
    append_text(append_text(append_text(table->report, end - 200, path), end, ": "), end, why);
    table->report_sequence = table->stretches[epoch & 1].sequence;
    table->report_is_gap = true;
    ADD(table->raised, 1);
}

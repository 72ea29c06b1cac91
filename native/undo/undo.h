/* What the library in a job's processes and the recorder beside them have in common.
 *
 * This code runs in signal handlers, on small stacks and between vfork and exec. So it calls no
 * libc, sets no errno, and keeps its large buffers in the table. It opens no file either, since
 * closing one would drop the process's POSIX locks on it. */
#pragma once

#include "table.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#pragma GCC visibility push(hidden)

#define LOAD(word) __atomic_load_n(&(word), __ATOMIC_SEQ_CST)
#define STORE(word, value) __atomic_store_n(&(word), value, __ATOMIC_SEQ_CST)
#define ADD(word, value) __atomic_add_fetch(&(word), value, __ATOMIC_SEQ_CST)
#define MILLISECOND 1000000L
/* Without progress for this long, the job goes on without its log. */
#define STALL_SECONDS 120

/* A system call that the filter lets pass. Returns minus the error's number. */
static inline long call6(long number, long a, long b, long c, long d, long e, long f) {
    register long r10 __asm__("r10") = d, r8 __asm__("r8") = e, r9 __asm__("r9") = f;
    __asm__ volatile("syscall; xor %%r9d, %%r9d" /* Or the next call might pass too. */
                     : "+a"(number), "+r"(r9)
                     : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8)
                     : "rcx", "r11", "memory", "cc");
    return number;
}
#define CALL_(number, a, b, c, d, e, ...) \
    call6(number, (long)(a), (long)(b), (long)(c), (long)(d), (long)(e), (long)SEEN << 32)
#define CALL(...) CALL_(__VA_ARGS__, 0, 0, 0, 0, 0, 0)

enum { DONT_SYNC = 0x4000 }; /* For `look`: a file server is not asked. */

struct status {
    uint64_t device, mount, inode, born;
    int64_t size, mtime;
    uint32_t mode, links; /* `mode` is 0 if there is no such file. */
};

struct target {
    int fd;
    const char *path; /* NULL for the descriptor itself. */
    bool follow;
};

enum change_kind { OPEN = 1, WRITE, OVERWRITE, MAP, RESTAMP, CREATE, REMOVE, RENAME, UNSEEN };

/* One system call, in the terms that matter here. */
struct change {
    enum change_kind kind;
    struct target at, to;
    int flags;
    int64_t offset, length; /* A WRITE's offset is -1 for the descriptor's own. */
    long data;              /* Where a WRITE's bytes are, or if `pieces` its iovecs. */
    int pieces;
    int thread;       /* Whose call it is. */
    int call, own_fd; /* For the recorder: its number, and `at.fd` as that thread has it. */

    struct status status, replaced;
    uint32_t entry, name, generation, renames, created;
    int root;
    bool watched, struck; /* It is in a shared scratch folder; its file's notes were struck out. */
    int64_t appended_at;
};

/* Each side has its own. */
bool peek(const struct change *change, void *into, long address, size_t size);
bool descriptor_state(const struct change *change, int *flags, int64_t *position);
uint32_t perform(enum task_kind kind, int root);

/* calls.c */
bool decode(long number, const long *arguments, struct change *change);

/* changes.c */
bool matters(struct change *change);
void before(struct change *change);
bool has_sequel(const struct change *change, long result);
void after(struct change *change, long result, bool is_done);

/* table.c */
void give_up(void);
bool is_given_up(void);
bool lock(uint32_t holder, int seconds);
void unlock(void);
bool wait_on(uint32_t *word, uint32_t seen, long nanoseconds);
void wake(uint32_t *word);
int64_t now(int clock);
long look(int fd, const char *path, int flags, struct status *status);
const struct stretch *stretch(void);
struct entry *find_entry(uint64_t first, uint64_t second, bool make);
void forget_entries(void);
struct record *add_note(int root, enum record_kind kind, uint32_t id, const char *path,
                        const void *data, size_t size);
void describe(struct record *record, const struct status *status);
void report_gap(const char *path, const char *why);

/* paths.c */
uint32_t known_root(const char *folder, const struct status *status);

/* owned.c */
bool is_watched(const char *path);
void note_unwatched(const char *path);
bool is_unwatched(struct target target);
void watch(const char *folder);
void own(const char *path, enum owned_kind kind);
void disown(const char *path);

/* text.c */
size_t length_of(const char *text);
char *append_text(char *at, const char *end, const char *text);
char *append_number(char *at, unsigned long number);
bool begins_with(const char *text, const char *prefix);
bool is_inside(const char *path, const char *folder);
const char *folder_holding(const char *path, const char *list, size_t size);
uint64_t hash_of(const char *text, size_t size, uint64_t seed);
size_t parent_length(const char *path);

#pragma GCC visibility pop

/* Shared by the files that decide what a change needs. All of it is done under the lock. */
#pragma once

#include "undo.h"

#pragma GCC visibility push(hidden)

enum { NO_LOG = -1, NO_PLACE = -2 };
enum { NO_REPLACE = 1, EXCHANGE = 2 }; /* The flags of renameat2. */
/* In the second half of an entry's key, where a file has its inode. */
#define NAME_KEY (0xfffeULL << 48)
#define VACATED_KEY (0xfffdULL << 48)
#define BLOCKS_KEY (0xffffULL << 48)

/* A restore would look for the job's appends in it, and take the rest for others' lines. So the
 * record of any other change to it, or to its name, must not be lost. */
static inline bool passes_for_a_log(const struct entry *file) {
    return file && (file->flags & (APPENDED_TO | REWRITTEN)) == APPENDED_TO;
}

/* paths.c */
bool resolve(struct target target, bool exists, char *into);
void distrust_folders(void);
const struct folder *folder_of(const char *path);
bool is_deleted(const char *path);
bool is_ignored(const char *path);
int root_of(const char *path);
struct entry *name_entry(const char *path, size_t length, bool make);

/* contents.c */
struct entry *touch(struct change *change, struct target target, struct status *status, char *path);
void forget_file(const struct status *status);
void touch_created(struct change *change, int fd);
void keep(struct entry *file, const struct status *status, const char *path, int64_t from,
          int64_t length);
void change_contents(struct change *change);
void contents_changed(struct change *change, long result, bool is_done);
void watch_later(struct entry *file, const char *path);

/* names.c */
void create(struct change *change, const char *path, int type);
void remove_name(struct change *change);
void rename_name(struct change *change);

/* changes.c */
void must_write(int root, bool guards);
void must_cover(int root, const char *path);

#pragma GCC visibility pop

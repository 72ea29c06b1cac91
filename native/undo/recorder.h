/* The parts of the recorder: the process beside a job that writes its undo log. */
#pragma once

#include "undo.h"

#include <sys/types.h>

enum { TAG_BYTES = 16, RECORDER = OUTSIDER | 1 };

/* blake2s.c */
void authenticate(const uint8_t key[32], const char *data, size_t size, uint8_t tag[TAG_BYTES]);

/* log.c. All are done under the lock. */
extern bool has_ended; /* The job has. */
extern struct stretch current;
int open_log(int root, const char *folder, bool is_new);
int log_folder(int root);
int duplicate_log(int root);
bool drain(int root);
void write_record(int root, struct record record, const char *path, const void *data);
void sync_log(int root);
void close_logs(void);
bool drop_log(int root, int64_t least, const char *why);
void report(void);

/* roots.c */
uint32_t find_root(const char *folder);

/* keeping.c */
void keep_blocks(int root, const struct task *task);
bool keep_link(int root, const struct task *task);
void keep_anchor(int root, const struct task *task);
bool keep_listing(int root, const char *folder);

/* containers.c */
bool leave_container(int thread, struct target *target, char *path);

/* trap.c */
bool has_returned(const struct trapped *call, const struct status *found);
bool has_moved_on(const struct trapped *call);
void answer(int listener, bool records);

/* recorder.c */
int make_table(const char *file, char **watched, int count);
void start_recording(int table_fd, int listener, pid_t init);
void answer_to_the_end(int listener);

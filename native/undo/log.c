/* Writing a stretch's logs, one on each file system that the job changes.
 *
 * A log shares the fate of the files that it tells of: it is there if they are, and the job cannot
 * change them while it is out of reach. It is a row of batches, each of which has a tag, its own
 * offset, its size, and records. */
#include "recorder.h"

#include <dirent.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

enum { REPORT_SECONDS = 30 };

struct stretch current;
bool has_ended;
static struct {
    int folder, file;
    struct stat status;
    off_t *size; /* Two mounts may show one folder. */
    char path[FOLDER_BYTES];
} logs[MOST_ROOTS];
static struct {
    uint8_t tag[TAG_BYTES];
    int64_t offset, size;
    char records[sizeof(struct record) + PATH_BYTES + BLOCK_BYTES + NOTES_BYTES];
} batch;

/* Returns an error's number. The folder is opened first, so no log has descriptor 0. */
int open_log(int root, const char *folder, bool is_new) {
    struct stat status;
    int at = open(folder, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    int file = at < 0 ? -1
                      : openat(at, current.name,
                               O_WRONLY | O_NOFOLLOW | O_CLOEXEC | (is_new ? O_CREAT : 0), 0600);
    if (file < 0 || fstat(file, &status) < 0 || (is_new && fsync(at) < 0 && errno != EINVAL)) {
        int error = errno;
        close(file), close(at);
        return error;
    }
    logs[root].folder = at, logs[root].file = file, logs[root].status = status;
    logs[root].size = &logs[root].status.st_size;
    for (int other = 0; other < root; other++)
        if (logs[other].file && logs[other].status.st_dev == status.st_dev &&
            logs[other].status.st_ino == status.st_ino)
            logs[root].size = logs[other].size;
    snprintf(logs[root].path, FOLDER_BYTES, "%s", folder);
    return 0;
}

int log_folder(int root) {
    return logs[root].file ? logs[root].folder : -1;
}

/* With a place of its own for errors, so that it takes none from the log's. */
int duplicate_log(int root) {
    return openat(log_folder(root), current.name, O_WRONLY | O_NOFOLLOW | O_CLOEXEC);
}

static void close_log(int root) {
    if (logs[root].file)
        close(logs[root].file), close(logs[root].folder);
    logs[root].file = 0;
    table->roots[root].unlogged = true;
}

/* Waits until the agent has put it in the store. Failing that, a log that is missing tells. */
void report(void) {
    for (int waits = 0; LOAD(table->raised) != LOAD(table->heard); waits++) {
        /* Whoever was about to change a new file system has died first. */
        if (LOAD(has_ended) && !table->report_is_gap && LOAD(table->lock) != OUTSIDER)
            return;
        ADD(table->progress, 1);
        nanosleep(&(struct timespec){0, 2 * MILLISECOND}, NULL);
        if (waits < REPORT_SECONDS * 500)
            continue;
        for (int root = 0; root < MOST_ROOTS; root++)
            if (logs[root].file)
                unlinkat(logs[root].folder, current.name, 0), close_log(root);
        char path[FOLDER_BYTES + sizeof current.name];
        for (char *known = current.known; *known; known += strlen(known) + 1)
            snprintf(path, sizeof path, "%s/%s", known, current.name), unlink(path);
        give_up();
        return;
    }
}

static int64_t each_log_file(int root, bool removes) {
    int64_t bytes = 0;
    struct stat status;
    DIR *folder = fdopendir(openat(logs[root].folder, ".", O_RDONLY | O_CLOEXEC));
    for (struct dirent *entry; folder && (entry = readdir(folder));)
        if (!fstatat(dirfd(folder), entry->d_name, &status, AT_SYMLINK_NOFOLLOW) &&
            S_ISREG(status.st_mode) && (!removes || !unlinkat(dirfd(folder), entry->d_name, 0)) &&
            status.st_nlink == 1)
            bytes += status.st_blocks * 512;
    if (folder)
        closedir(folder);
    return bytes;
}

/* Gives the logs' room back, if that is at least so much. */
bool drop_log(int root, int64_t least, const char *why) {
    if (!logs[root].file || each_log_file(root, false) < least)
        return false;
    each_log_file(root, true);
    close_log(root);
    report_gap(logs[root].path, why);
    report();
    return true;
}

static void fail(int root) {
    char why[200];
    snprintf(why, sizeof why, "the log could not be written (%s)", strerror(errno));
    drop_log(root, 0, why);
}

static void write_batch(int root) {
    if (!batch.size || !logs[root].file)
        return;
    size_t size = batch.records + batch.size - (char *)&batch, done = 0;
    batch.offset = *logs[root].size;
    authenticate(current.key, (char *)&batch.offset, size - TAG_BYTES, batch.tag);
    for (ssize_t count; done < size; done += count)
        if ((count = pwrite(logs[root].file, (char *)&batch + done, size - done,
                            batch.offset + done)) <= 0)
            return fail(root);
    *logs[root].size += size;
    ADD(table->progress, 1);
}

/* Writes the notes that wait in the table. False if there were none. */
bool drain(int index) {
    struct root *root = &table->roots[index];
    uint32_t used = root->used % (NOTES_BYTES + 1);
    batch.size = 0;
    for (uint64_t at = 0, size; at + sizeof(struct record) <= used; at += size) {
        struct record record = *(struct record *)(root->notes + at);
        size = (sizeof record + record.path_size + record.data_size + 7) & ~7UL;
        if (record.kind != VOID && at + size <= used)
            memcpy(batch.records + batch.size, root->notes + at, size), batch.size += size;
    }
    root->used = 0, root->drains++;
    write_batch(index);
    return batch.size;
}

/* After the notes before it. Its data may be a block. */
void write_record(int root, struct record record, const char *path, const void *data) {
    drain(root);
    record.path_size = strnlen(path, PATH_BYTES);
    record.time = ++table->last_time;
    batch.size = (sizeof record + record.path_size + record.data_size + 7) & ~7UL;
    memcpy(batch.records, &record, sizeof record);
    memcpy(mempcpy(batch.records + sizeof record, path, record.path_size), data, record.data_size);
    write_batch(root);
}

void sync_log(int root) {
    if (logs[root].file && fdatasync(logs[root].file) < 0 && errno != EINVAL)
        fail(root);
}

/* Nothing follows in this stretch. */
void close_logs(void) {
    for (int root = 0; root < MOST_ROOTS; root++) {
        if (logs[root].file)
            write_record(root, (struct record){.kind = ENDED}, "", ""), sync_log(root);
        close_log(root);
    }
    table->roots_used = 0;
}

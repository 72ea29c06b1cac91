/* Saving what a change is about to destroy. */
#include "recorder.h"

#include "calls.h"

#include <dirent.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

enum { LARGEST_IN_LOG = 8 << 20, COPY_STEP = 64 << 20, ANCHOR_BYTES = 64 };

static char block[BLOCK_BYTES];

static void link_name(char *name, uint32_t id) {
    sprintf(name, "%s.%u", current.name, id);
}

/* By its path, or by the link that was made when the job removed that. */
static int open_file(int root, const struct task *task) {
    char name[96];
    struct stat status;
    link_name(name, task->id);
    for (int n = 0, flags = O_RDONLY | O_NONBLOCK | O_NOFOLLOW | O_CLOEXEC; n < 2; n++) {
        int file = n ? openat(log_folder(root), name, flags) : open(task->path, flags);
        if (file >= 0 && !fstat(file, &status) && status.st_ino == task->inode)
            return file;
        if (file >= 0)
            close(file);
        else if (errno != ENOENT)
            return -1;
    }
    errno = ENOENT;
    return -1;
}

static bool copy_data(int file, int copy, off_t at, off_t end) {
    while (at < end && (at = lseek(file, at, SEEK_DATA)) >= 0) {
        off_t hole = lseek(file, at, SEEK_HOLE), to = at;
        for (hole = hole < end ? hole : end; at < hole; ADD(table->progress, 1)) {
            size_t size = hole - at < COPY_STEP ? hole - at : COPY_STEP;
            if (copy_file_range(file, &at, copy, &to, size, 0) > 0)
                continue;
            ssize_t count = pread(file, block, size < sizeof block ? size : sizeof block, at);
            if (count <= 0 || pwrite(copy, block, count, at) != count)
                return false;
            to = at += count;
        }
    }
    return at >= 0 || errno == ENXIO;
}

/* At the same offsets, with its holes, and for nothing where the file system can share blocks. */
static bool copy_range(int root, int file, const struct task *task) {
    char name[128];
    struct status status;
    link_name(name, task->id);
    sprintf(name + strlen(name), ".%lld", (long long)task->offset);
    int copy = openat(log_folder(root), name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    off_t end = task->offset + task->length;
    bool done = copy >= 0 &&
                (!ioctl(copy, CLONE_FILE, file) || copy_data(file, copy, task->offset, end)) &&
                !ftruncate(copy, end) && !fsync(copy) && !look(log_folder(root), name, 0, &status);
    int error = errno;
    close(copy);
    if (!done)
        return errno = error, false;
    fsync(log_folder(root));
    struct record record = {COPIED,
                            .data_size = strlen(name),
                            .id = task->id,
                            .offset = task->offset,
                            .size = task->length,
                            .mtime = status.mtime};
    write_record(root, record, "", name);
    return true;
}

static bool log_range(int root, int file, const struct task *task) {
    for (int64_t done = 0; done < task->length; done += BLOCK_BYTES) {
        int64_t left = task->length - done;
        ssize_t size =
            pread(file, block, left < BLOCK_BYTES ? left : BLOCK_BYTES, task->offset + done);
        if (size <= 0)
            return !size; /* Somebody else has cut it short, which the log tells. */
        struct record record = {BLOCK, .data_size = size, .id = task->id,
                                .offset = task->offset + done};
        write_record(root, record, "", block);
    }
    return true;
}

void keep_blocks(int root, const struct task *task) {
    if (log_folder(root) < 0)
        return;
    int file = open_file(root, task);
    bool kept =
        file >= 0 && (task->length > LARGEST_IN_LOG ? copy_range : log_range)(root, file, task);
    int error = errno;
    close(file);
    if (!kept && (error == ENOSPC || error == EDQUOT))
        drop_log(root, 0, "there is no room for the log");
    else if (!kept)
        report_gap(task->path, "its old contents could not be read");
}

bool keep_link(int root, const struct task *task) {
    char name[96];
    struct stat status;
    int folder = log_folder(root);
    link_name(name, task->id);
    if (linkat(AT_FDCWD, task->path, folder, name, 0) < 0 && errno != EEXIST)
        return false;
    if (fstatat(folder, name, &status, AT_SYMLINK_NOFOLLOW) < 0 || status.st_ino != task->inode)
        return unlinkat(folder, name, 0), false;
    fsync(folder);
    write_record(root, (struct record){LINKED, .data_size = strlen(name), .id = task->id}, "",
                 name);
    return true;
}

/* By it a restore can tell that the part of a shared log before the job's lines has not moved. */
void keep_anchor(int root, const struct task *task) {
    int file = open_file(root, task);
    int64_t size = task->offset < ANCHOR_BYTES ? task->offset : ANCHOR_BYTES;
    if (file >= 0 && size > 0 && pread(file, block, size, task->offset - size) == size)
        write_record(root, (struct record){ANCHOR, .data_size = size, .id = task->id}, "", block);
    close(file);
}

/* The pieces of one listing have the same id. */
bool keep_listing(int root, const char *path) {
    DIR *folder = opendir(path);
    if (!folder)
        return false;
    struct record record = {LISTED, .id = ++table->last_id};
    for (struct dirent *entry; (entry = readdir(folder));) {
        size_t size = strlen(entry->d_name) + 1;
        if (record.data_size + size > sizeof block)
            write_record(root, record, path, block), record.data_size = 0;
        memcpy(block + record.data_size, entry->d_name, size);
        record.data_size += size;
    }
    closedir(folder);
    record.check = true; /* The last. */
    write_record(root, record, path, block);
    return true;
}

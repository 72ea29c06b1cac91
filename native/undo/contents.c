/* What a change to a file's contents, mode or time needs. */
#include "changes.h"

#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

enum { READ_AHEAD_BLOCKS = 16 };

static struct entry *file_entry(const struct status *status, bool make) {
    return find_entry(status->device ^ status->born << 1, status->inode, make);
}

/* Its inode is about to be free, and a file server tells no time of birth by which the next file to
 * get it would be known from this one. */
void forget_file(const struct status *status) {
    struct entry *file = file_entry(status, false);
    if (file)
        file->key[1] = NAME_KEY;
}

static void set_task(struct entry *file, const struct status *status, const char *path) {
    table->task.id = file->id;
    table->task.inode = status->inode;
    append_text(table->task.path, table->task.path + PATH_BYTES, path);
}

static void note_touched(struct entry *file, struct entry *name, int root,
                         const struct status *status, const char *path) {
    bool is_new = name && name->flags & FRESH && (S_ISDIR(status->mode) || !status->size);
    file->root = root;
    file->flags = KNOWN | (is_new ? FRESH | SAVED : 0);
    file->id = is_new && name->id ? name->id : ++table->last_id;
    file->original = is_new ? name->original : status->size;
    file->size = status->size, file->mtime = status->mtime;
    if (is_new && S_ISREG(status->mode))
        name->flags = 0;
    if (is_new)
        name->id = 0;
    struct record *record = add_note(root, TOUCHED, file->id, path, NULL, 0);
    describe(record, status);
    record->fresh = is_new;
    must_write(root, !is_new);
}

static struct entry *first_touch(struct change *change, struct status *status, const char *path) {
    if (is_deleted(path)) /* It gets no entry, since nothing tells when its inode is free. */
        return NULL;
    int root = root_of(path);
    if (root == NO_PLACE && change->kind != RESTAMP && !CALL(SYS_access, path, W_OK))
        report_gap(path, "its file system has no folder in which you can keep a log");
    struct entry *name = name_entry(path, length_of(path), false), *file = file_entry(status, true);
    if (!file || root < 0) {
        if (file && !is_ignored(path) && root == NO_LOG) /* Or a rename could bring it out. */
            file->flags = UNLOGGED;
        else if (file)
            file->key[1] = NAME_KEY;
        return NULL;
    }
    note_touched(file, name, root, status, path);
    if (!(file->flags & FRESH) && S_ISREG(status->mode) && status->size && change->kind == WRITE) {
        set_task(file, status, path);
        table->task.offset = status->size;
        perform(READ_ANCHOR, root);
    }
    return file;
}

/* In a burst the note of its creation is still at hand, which spares its first write a search for
 * its path. */
void touch_created(struct change *change, int fd) {
    struct entry *name = &table->entries[change->name % MOST_ENTRIES], *file;
    struct root *root = &table->roots[change->root % MOST_ROOTS];
    struct status status;
    if (look(fd, NULL, 0, &status) || !S_ISREG(status.mode) || status.size)
        return;
    if ((file = file_entry(&status, false)) && file->id >= change->created)
        return;
    if (file) /* Of one that somebody else has removed. */
        forget_file(&status);
    if (name->id != change->created || name->flags != FRESH || root->remote ||
        name->original >> 32 != root->drains || change->renames != table->renames ||
        !(file = file_entry(&status, true)))
        return;
    struct record *created = (struct record *)(root->notes + (uint32_t)name->original % NOTES_BYTES);
    size_t length = created->path_size % PATH_BYTES;
    __builtin_memcpy(table->path, created + 1, length), table->path[length] = '\0';
    note_touched(file, name, change->root, &status, table->path);
}

static bool is_as_left(const struct entry *file, const struct status *status) {
    return file->size == status->size && file->mtime == status->mtime;
}

/* The file's entry, or NULL if it needs no log. `path` is filled in if it is empty and needed. */
struct entry *touch(struct change *change, struct target target, struct status *status,
                    char *path) {
    struct entry *file = file_entry(status, false);
    bool at_rest = file && (file->flags & (KNOWN | SHARED)) == KNOWN && !file->busy;
    if (file && !(at_rest && S_ISREG(status->mode) && !is_as_left(file, status)))
        return file->flags & UNLOGGED ? NULL : file;
    /* Another of the job's threads may have been at it since the caller looked. */
    if (look(target.fd, target.path, target.follow ? 0 : AT_SYMLINK_NOFOLLOW, status))
        return NULL;
    if (file != file_entry(status, false))
        return touch(change, target, status, path);
    if (file && !is_as_left(file, status)) {
        file->flags |= SHARED | PINNED;
        add_note(file->root, OTHERS, file->id, NULL, NULL, 0);
        must_write(file->root, true);
    }
    if (file)
        return file;
    if (*path || resolve(target, true, path))
        return first_touch(change, status, path);
    report_gap("a file", "its path could not be found");
    return NULL;
}

static bool is_kept(struct entry *file, int64_t block) {
    struct entry *bits = find_entry(block / 64, BLOCKS_KEY | file->id, false);
    return bits && (uint64_t)bits->size >> block % 64 & 1;
}

/* Has the recorder save those blocks of the old contents that it has not saved yet. */
void keep(struct entry *file, const struct status *status, const char *path, int64_t from,
          int64_t length) {
    if (file->flags & SAVED || from >= file->original || !length)
        return;
    int64_t blocks = (file->original - 1) / BLOCK_BYTES + 1, block = from / BLOCK_BYTES;
    int64_t end = length > file->original - from ? blocks : (from + length - 1) / BLOCK_BYTES + 1;
    bool whole = !block && end == blocks;
    while (block < end && is_kept(file, block))
        block++;
    /* One who overwrites a file in order would otherwise wait for a sync at every block. */
    if (block < end && block > 1 && is_kept(file, block - 1) && is_kept(file, block - 2))
        end = end + READ_AHEAD_BLOCKS < blocks ? end + READ_AHEAD_BLOCKS : blocks;
    while (block < end) {
        int64_t first = block;
        while (block < end && !is_kept(file, block))
            block++;
        if (block == first) {
            block++;
            continue;
        }
        int64_t last = block == blocks ? file->original : block * BLOCK_BYTES;
        set_task(file, status, path);
        table->task.offset = first * BLOCK_BYTES, table->task.length = last - first * BLOCK_BYTES;
        perform(KEEP, file->root);
        must_write(file->root, true);
        for (struct entry *bits; !whole && first < block; first++)
            if ((bits = find_entry(first / 64, BLOCKS_KEY | file->id, true)))
                bits->size |= 1ULL << first % 64;
    }
    file->flags |= whole ? SAVED : 0;
}

/* Sums the pieces of a write up, and copies its first bytes if `into` is given. */
static size_t gather(struct change *change, char *into) {
    struct iovec piece = {(void *)change->data, change->length};
    size_t gathered = 0;
    change->length = 0;
    for (int n = 0; n < (change->pieces ? change->pieces : 1); n++) {
        if (change->pieces && !peek(change, &piece, change->data + n * sizeof piece, sizeof piece))
            break;
        size_t wanted =
            piece.iov_len < CHECKED_BYTES - gathered ? piece.iov_len : CHECKED_BYTES - gathered;
        if (into && wanted && peek(change, into + gathered, (long)piece.iov_base, wanted))
            gathered += wanted;
        change->length += piece.iov_len;
    }
    return gathered;
}

/* Others may append at the same time, so it is known by its bytes as well as its place. */
static void note_append(struct change *change, struct entry *file) {
    size_t size = change->data ? gather(change, table->spare) : 0;
    if (!size)
        return; /* The kernel copies into no file that is open for appending. */
    uint32_t crc = ~0u;
    for (size_t n = 0; n < size; n++)
        crc = table->crc[(crc ^ table->spare[n]) & 0xff] ^ crc >> 8;
    struct record *record = add_note(file->root, APPENDED, file->id, NULL, table->spare,
                                     size < HEAD_BYTES ? size : HEAD_BYTES);
    record->offset = change->appended_at = change->status.size;
    record->size = change->length, record->check = ~crc;
    file->flags |= APPENDED_TO;
    must_write(file->root, false);
}

/* Asks the recorder to look at the file once it is quiet. With no room, nobody does. */
void watch_later(struct entry *file, const char *path) {
    uint32_t index = file - table->entries;
    for (int n = 0; n < MOST_UNSETTLED && length_of(path) < FOLDER_BYTES; n++) {
        struct unsettled *slot = &table->unsettled[(file->slot + n) % MOST_UNSETTLED];
        if (!slot->entry || slot->entry == index) {
            file->slot += n;
            if (!slot->entry)
                slot->trapped.thread = 0;
            slot->entry = index, slot->changes = file->changes - 1;
            append_text(slot->path, slot->path + FOLDER_BYTES, path);
            return;
        }
    }
}

static const char *path_for(struct change *change) {
    if (!*table->path && !resolve(change->at, true, table->path))
        *table->path = '\0';
    return table->path;
}

/* False if the descriptor cannot change the file. Then an offset of -1 stands for an append. */
static bool place(struct change *change) {
    int flags;
    int64_t position = 0;
    if (!descriptor_state(change, &flags, change->offset < 0 ? &position : NULL))
        return false;
    if (change->kind == WRITE && change->pieces)
        gather(change, NULL);
    if (change->kind == WRITE)
        change->offset = (flags | change->flags) & O_APPEND ? -1
                         : change->offset < 0               ? position
                                                            : change->offset;
    return flags & (O_WRONLY | O_RDWR);
}

void change_contents(struct change *change) {
    bool by_descriptor = change->kind == WRITE || change->kind == MAP;
    struct entry *file = file_entry(&change->status, false);
    if ((file && file->flags & UNLOGGED) || (by_descriptor && !place(change)))
        return;
    if (!(file = touch(change, change->at, &change->status, table->path)))
        return;
    /* A mapping that is made writable later goes unseen, and then passes for another's change. */
    if (change->kind == MAP && !(change->flags & PROT_WRITE))
        return;
    if (!S_ISREG(change->status.mode))
        return;
    if (change->kind == WRITE && change->offset < 0) {
        note_append(change, file);
    } else {
        if (!(file->flags & SAVED) && change->offset < file->original && change->length)
            keep(file, &change->status, path_for(change), change->offset, change->length);
        if (!(file->flags & IS_CHANGING)) {
            /* Of a mode or a time alone, so that appends can still be told apart. */
            add_note(file->root, CHANGING, file->id, NULL, NULL, 0)->check =
                change->kind == RESTAMP;
            must_write(file->root, change->kind != RESTAMP && passes_for_a_log(file));
        }
        file->flags |= change->kind == RESTAMP ? 0 : IS_CHANGING | REWRITTEN;
    }
    if (change->kind == MAP && !(file->flags & IS_MAPPED)) {
        file->flags |= IS_MAPPED;
        add_note(file->root, MAPPED, file->id, NULL, NULL, 0);
        must_write(file->root, false);
    }
    file->flags &= ~KNOWN;
    file->busy++, file->changes++;
    change->entry = file - table->entries, change->root = file->root;
}

static struct trapped trapped(const struct change *change) {
    const struct status *before = &change->status;
    int64_t start = change->offset < 0 ? before->size : change->offset;
    int64_t end = change->kind == WRITE ? start + change->length : INT64_MAX;
    return (struct trapped){change->thread, change->call, table->ticks, before->size, before->mtime, end};
}

/* `is_done` is false for the recorder, which does not see a call end. */
void contents_changed(struct change *change, long result, bool is_done) {
    struct entry *file = &table->entries[change->entry];
    uint32_t index = change->entry;
    bool appended = change->kind == WRITE && change->offset < 0 && change->data;
    if (appended && is_done && result != change->length) {
        struct record *record = add_note(file->root, SHORTENED, file->id, NULL, NULL, 0);
        record->offset = change->appended_at, record->size = result < 0 ? 0 : result;
        must_write(file->root, false);
    }
    file->busy -= file->busy > 0;
    if (file->flags & IS_MAPPED)
        return;
    /* A file server stamps a file only when it is written back. */
    struct status status;
    if (!is_done || table->roots[file->root % MOST_ROOTS].remote) {
        if (table->unsettled[file->slot].entry != index)
            watch_later(file, path_for(change));
        if (!is_done && table->unsettled[file->slot].entry == index)
            table->unsettled[file->slot].trapped = trapped(change);
    } else if (!file->busy && !look(change->at.fd, change->at.path, 0, &status)) {
        file->flags |= KNOWN;
        file->size = status.size, file->mtime = status.mtime;
    }
    if (!(file->flags & DIRTY)) {
        file->flags |= DIRTY;
        file->next_dirty = table->first_dirty, table->first_dirty = index;
    }
}

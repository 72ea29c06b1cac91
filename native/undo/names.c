/* What making, removing and renaming a name needs. */
#include "changes.h"

#include <unistd.h>

enum { LARGEST_COPIED = 256 << 10 };

static struct entry *vacancy(const char *path, bool make) {
    return find_entry(hash_of(path, length_of(path), 0), VACATED_KEY, make);
}

static void vacate(int root, const char *path) {
    struct entry *name = vacancy(path, true);
    if (name)
        name->flags = VACATED, table->roots[root].has_vacancies = true;
}

/* What takes an old file's name may have its inode too. Were its record lost, it would pass for that
 * file, and the call that took the file away for one that had failed. */
static void fill_vacancy(int root, const char *path) {
    struct entry *name = table->roots[root].has_vacancies ? vacancy(path, false) : NULL;
    if (name && name->flags)
        name->flags = 0, must_write(root, true);
}

/* Whether a restore would miss a new file whose name had gone without a record. */
static bool needs_its_name(const struct entry *file) {
    return passes_for_a_log(file) || (file && file->flags & SWAPPED);
}

/* `type` is S_IFREG or S_IFDIR for one that begins empty. */
void create(struct change *change, const char *path, int type) {
    int index = root_of(path);
    if (index < 0)
        return; /* With no folder to write in, the call fails. */
    struct record *record = add_note(index, CREATED, ++table->last_id, path, NULL, 0);
    struct root *root = &table->roots[index];
    struct entry *name = name_entry(path, length_of(path), true);
    record->mode = type;
    if (name) {
        name->flags = type == S_IFDIR ? FRESH | COVERED : type ? FRESH : 0;
        name->id = type == S_IFREG ? record->id : 0;
        name->original = (int64_t)root->drains << 32 | ((char *)record - root->notes);
        change->name = name - table->entries, change->renames = table->renames;
    }
    change->created = record->id, change->root = index;
    fill_vacancy(index, path);
    must_cover(index, path);
}

/* Of a file that came and went before any of its notes was written. */
static bool strike_out(struct entry *file) {
    struct root *root = &table->roots[file->root % MOST_ROOTS];
    uint32_t at = (uint32_t)file->original % NOTES_BYTES & ~7u;
    if ((file->flags & (FRESH | PINNED)) != FRESH || file->original >> 32 != root->drains)
        return false;
    struct record *first = (struct record *)(root->notes + at);
    if (first->kind != CREATED || first->id != file->id)
        return false;
    while (at + sizeof(struct record) <= root->used && at + sizeof(struct record) <= NOTES_BYTES) {
        struct record *record = (struct record *)(root->notes + at);
        record->kind = record->id == file->id ? VOID : record->kind;
        at += (sizeof *record + record->path_size + record->data_size % NOTES_BYTES + 7) & ~7u;
    }
    return true;
}

/* A link costs nothing, but holds the file's room, and the log cannot vouch for its bytes. */
static void keep_whole(struct entry *file, const struct status *status, const char *path) {
    if (status->links > 1 || (!(file->flags & SAVED) && file->original > LARGEST_COPIED) ||
        (!(file->flags & SAVED) && CALL(SYS_access, path, R_OK))) {
        table->task.id = file->id, table->task.inode = status->inode;
        append_text(table->task.path, table->task.path + PATH_BYTES, path);
        if (perform(LINK, file->root))
            return;
    }
    keep(file, status, path, 0, INT64_MAX);
}

static void note_removal(struct change *change, struct target target, struct status *status,
                         char *path) {
    int root = root_of(path);
    if (root < 0)
        return;
    struct entry *file = NULL, *name = name_entry(path, length_of(path), false);
    bool fresh = S_ISDIR(status->mode) && name && name->flags & FRESH;
    if (S_ISREG(status->mode) && !(file = touch(change, target, status, path)))
        return;
    if (file && status->links == 1 && strike_out(file)) {
        file->flags = UNLOGGED, file->key[1] = NAME_KEY;
        change->struck = true;
        return;
    }
    if (file) {
        fresh = file->flags & FRESH;
        file->flags |= PINNED;
        if (!fresh)
            keep_whole(file, status, path);
    }
    long size = S_ISLNK(status->mode) ? CALL(SYS_readlink, path, table->spare, PATH_BYTES) : 0;
    struct record *record =
        add_note(root, REMOVED, file ? file->id : 0, path, table->spare, size < 0 ? 0 : size);
    describe(record, status);
    record->fresh = fresh;
    if (name)
        name->flags = 0;
    /* Unless the log has a link to it, and may yet need its blocks. */
    if (!file || (status->links == 1 && (file->flags & SAVED || !file->original)))
        forget_file(status);
    if (!fresh)
        vacate(root, path);
    must_write(root, !fresh || needs_its_name(file));
}

void remove_name(struct change *change) {
    note_removal(change, change->at, &change->status, table->path);
}

/* What enters or leaves a folder that has no log is made, or removed, for all that the log knows.
 */
static void cross_border(struct change *change, bool enters) {
    if (change->flags & EXCHANGE || (!enters && S_ISDIR(change->status.mode)))
        report_gap(table->path, "it was moved into a folder that has no log");
    else if (enters)
        create(change, table->other, 0);
    else
        remove_name(change);
}

void rename_name(struct change *change) {
    char *from = table->path, *to = table->other;
    int root = root_of(from), to_root = root_of(to);
    if (root >= 0 && to_root >= 0 &&
        (table->roots[root].device != table->roots[to_root].device ||
         table->roots[root].mount != table->roots[to_root].mount))
        return; /* It fails, and the caller will copy instead. */
    struct entry *file = NULL, *other = NULL;
    if (root >= 0 && S_ISREG(change->status.mode) &&
        (file = touch(change, change->at, &change->status, from)))
        file->flags |= PINNED | (change->flags & EXCHANGE ? SWAPPED : 0);
    if (change->flags & EXCHANGE && S_ISREG(change->replaced.mode))
        other = touch(change, change->to, &change->replaced, to);
    else if (!(change->flags & EXCHANGE) && change->replaced.mode)
        note_removal(change, change->to, &change->replaced, to);
    if (other)
        other->flags |= PINNED | SWAPPED;
    if (root < 0 || to_root < 0) {
        if (root >= 0 || to_root >= 0)
            cross_border(change, root < 0);
        return;
    }
    bool fresh = file && file->flags & FRESH && !(change->flags & EXCHANGE);
    enum record_kind kind = change->flags & EXCHANGE ? EXCHANGED : RENAMED;
    struct record *record = add_note(root, kind, file ? file->id : 0, from, to, length_of(to));
    describe(record, &change->status);
    record->fresh = fresh;
    if (file && table->unsettled[file->slot].entry == file - table->entries)
        watch_later(file, to);
    if (S_ISDIR(change->status.mode) || S_ISDIR(change->replaced.mode))
        table->renames++;
    if (!fresh && kind == RENAMED)
        vacate(root, from);
    fill_vacancy(to_root, to);
    must_write(root, !fresh || root != to_root || needs_its_name(file));
    if (fresh && root == to_root)
        must_cover(root, to);
}

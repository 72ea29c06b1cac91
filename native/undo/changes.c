/* Before and after each change that a job makes, whoever has seen it coming.
 *
 * A record that guards old data is durable before its change. So is any other, for as long as the
 * job can afford the wait. In a burst the others follow within a tick of the recorder's, and the
 * log says so first: it then holds the names that each folder had, and so what is new is known. */
#include "changes.h"

/* Which roots have notes that this change must not overtake. The lock guards it. */
static uint32_t unwritten, guarding;

void must_write(int root, bool guards) {
    unwritten |= 1u << root % MOST_ROOTS;
    guarding |= (uint32_t)guards << root % MOST_ROOTS;
}

static bool defers(int root) {
    return table->roots[root].deferring || LOAD(table->credit) <= 0;
}

/* As must_write, for a note of a new name. */
void must_cover(int root, const char *path) {
    size_t length = parent_length(path);
    struct entry *folder = defers(root) ? name_entry(path, length, true) : NULL;
    bool lists = folder && !(folder->flags & COVERED);
    if (lists) {
        append_text(table->task.path, table->task.path + length + 1, path);
        folder->flags |= perform(LIST, root) ? COVERED : 0;
    }
    must_write(root, lists || !folder);
}

static void write_notes(void) {
    for (int index = 0; unwritten; index++, unwritten >>= 1, guarding >>= 1) {
        struct root *root = &table->roots[index];
        if (!(unwritten & 1))
            continue;
        bool may_wait = !(guarding & 1) && defers(index);
        root->noted = true;
        if (may_wait && root->deferring)
            continue;
        if (defers(index) && !root->deferring) {
            add_note(index, DEFERRING, 0, NULL, NULL, 0);
            root->deferring = true;
        }
        perform(FLUSH, index);
    }
    if (!LOAD(table->awake))
        STORE(table->awake, 1), wake(&table->awake);
}

/* Looks at what the call names, without the lock. False if it will fail, or change no file. */
bool matters(struct change *change) {
    struct status *found = &change->status, *replaced = &change->replaced;
    long error =
        look(change->at.fd, change->at.path, change->at.follow ? 0 : AT_SYMLINK_NOFOLLOW, found);
    bool is_file = S_ISREG(found->mode) && found->links, is_folder = S_ISDIR(found->mode);
    switch (change->kind) {
    case OPEN:
        return error == -ENOENT ? change->flags & O_CREAT : is_file && !(change->flags & O_EXCL);
    case CREATE: return error == -ENOENT;
    case REMOVE: return !error && is_folder == !!(change->flags & AT_REMOVEDIR);
    case RESTAMP: return is_file || is_folder;
    case RENAME:
        if (error ||
            ((error = look(change->to.fd, change->to.path, AT_SYMLINK_NOFOLLOW, replaced)) &&
             error != -ENOENT))
            return false;
        if (error)
            return !(change->flags & EXCHANGE);
        return !(change->flags & NO_REPLACE) &&
               (change->flags & EXCHANGE || is_folder == S_ISDIR(replaced->mode)) &&
               (found->inode != replaced->inode || found->device != replaced->device);
    default: return is_file;
    }
}

static void note(struct change *change) {
    if (table->current != LOAD(table->epoch))
        perform(SWITCH, 0);
    if (table->entries_used > MOST_ENTRIES - 4096)
        perform(SETTLE, 0), forget_entries();
    change->generation = table->generation;
    bool creates = change->kind == CREATE || (change->kind == OPEN && !change->status.mode);
    if (creates) {
        create(change, table->path, change->kind == OPEN ? S_IFREG : change->flags);
    } else if (change->kind == REMOVE) {
        remove_name(change);
    } else if (change->kind == RENAME) {
        rename_name(change);
    } else if (change->kind == UNSEEN) {
        if (resolve(change->at, true, table->path) && root_of(table->path) != NO_LOG)
            report_gap(table->path, "it is written by asynchronous I/O");
    } else if (change->kind != OPEN || change->flags & O_TRUNC) {
        change->length = change->kind == OPEN ? INT64_MAX : change->length;
        change_contents(change);
    }
    write_notes();
}

/* Under the lock, once `matters` has said yes. */
void before(struct change *change) {
    bool by_name = change->kind == OPEN || change->kind >= CREATE, logs = LOAD(table->epoch);
    *table->path = '\0';
    if (by_name && change->kind != UNSEEN) {
        if (!resolve(change->at, change->status.mode, table->path) ||
            (change->kind == RENAME && !resolve(change->to, false, table->other))) {
            /* A folder on the way is missing, and the call fails too. Or descriptors have run out.
             */
            long spare = CALL(SYS_open, "/", O_PATH | O_CLOEXEC);
            if (spare >= 0)
                CALL(SYS_close, spare);
            else if (logs && change->kind != OPEN)
                report_gap("a process", "it had no descriptor to spare"), perform(REPORT, 0);
            return;
        }
        if (change->kind != OPEN && (S_ISDIR(change->status.mode) || S_ISDIR(change->replaced.mode)))
            distrust_folders();
        if (!(change->watched = is_watched(table->path)) && !logs)
            note_unwatched(table->path);
        if (change->kind == RENAME)
            own(table->other, MADE);
        else if (change->kind != REMOVE && change->watched)
            own(table->path, change->status.mode ? WRITTEN : MADE);
    }
    if (logs)
        note(change);
    if (logs && LOAD(table->raised) != LOAD(table->heard))
        perform(REPORT, 0);
}

/* Whether `after` has anything to do. */
bool has_sequel(const struct change *change, long result) {
    bool leaves = change->kind == REMOVE || change->kind == RENAME;
    return change->entry || (change->kind == OPEN && change->name) || (change->watched && leaves) ||
           (result < 0 && (change->created || change->watched || change->struck));
}

/* Under the lock. `is_done` is false for the recorder, which can only expect the call to succeed.
 */
void after(struct change *change, long result, bool is_done) {
    bool leaves = result >= 0 && (change->kind == REMOVE ||
                                  (change->kind == RENAME && !(change->flags & EXCHANGE)));
    bool never_came = result < 0 && !change->status.mode;
    if (is_done)
        *table->path = '\0';
    /* rmdir may fail, and the recorder would never hear of it. */
    if (change->watched && (leaves || never_came) && (is_done || !S_ISDIR(change->status.mode)) &&
        (*table->path || resolve(change->at, false, table->path)))
        disown(table->path);
    if (!table->current || change->generation != table->generation)
        return;
    if (change->entry)
        contents_changed(change, result, is_done);
    if (is_done && result >= 0 && change->kind == OPEN && change->name)
        touch_created(change, result);
    if (result < 0 && change->created) {
        add_note(change->root, CANCELLED, change->created, NULL, NULL, 0);
        must_write(change->root, false);
    }
    if (result < 0 && change->struck &&
        resolve(change->kind == RENAME ? change->to : change->at, false, table->path))
        create(change, table->path, 0);
    write_notes();
}

/* The whole path of what a call names, and the log that covers it. */
#include "changes.h"

#include <unistd.h>

enum { DISTRUSTED_TICKS = 20 };

static bool path_of(int fd, char *into) {
    char link[48];
    append_number(append_text(link, link + 32, "/proc/thread-self/fd/"), fd);
    long length = fd == AT_FDCWD ? CALL(SYS_getcwd, into, PATH_BYTES) - 1
                                 : CALL(SYS_readlink, link, into, PATH_BYTES - 1);
    if (length <= 0 || length >= PATH_BYTES - 1)
        return false;
    into[length] = '\0';
    return into[0] == '/';
}

/* Closing a descriptor of this kind drops no lock. */
static bool path_at(int folder, const char *path, char *into) {
    int fd = CALL(SYS_openat, folder, path, O_PATH | O_CLOEXEC);
    bool found = fd >= 0 && path_of(fd, into);
    if (fd >= 0)
        CALL(SYS_close, fd);
    return found;
}

/* A folder that the job moves or removes may do so a moment after it was noted. */
void distrust_folders(void) {
    table->folders_from = table->ticks + DISTRUSTED_TICKS;
}

static bool is_current(const struct folder *folder) {
    return folder->length && folder->tick == table->ticks && table->ticks >= table->folders_from;
}

/* Asking /proc costs a third as much as making a file, and most come several to a folder. Returns
 * the path's length, or 0. */
static size_t path_of_folder(int fd, const char *path, char *into) {
    struct status status;
    if (look(fd, *path ? path : ".", DONT_SYNC, &status))
        return 0;
    struct folder *known = &table->folders[table->last_folder = status.inode % MOST_FOLDERS];
    if (is_current(known) && known->inode == status.inode && known->born == status.born &&
        known->device == status.device && known->mount == status.mount) {
        size_t length = known->length % FOLDER_BYTES;
        return __builtin_memcpy(into, known->path, length + 1), length;
    }
    size_t length = (*path ? path_at(fd, path, into) : path_of(fd, into)) ? length_of(into) : 0;
    known->length = 0;
    if (status.born && length < FOLDER_BYTES) { /* Or the next to get its inode would pass for it. */
        known->device = status.device, known->mount = status.mount;
        known->inode = status.inode, known->born = status.born;
        __builtin_memcpy(known->path, into, length + 1);
        known->tick = table->ticks, known->length = length;
    }
    return length;
}

/* The last one that was found, or NULL if that is not the path's. */
const struct folder *folder_of(const char *path) {
    const struct folder *last = &table->folders[table->last_folder % MOST_FOLDERS];
    bool is_it = is_current(last) && last->length == parent_length(path);
    return is_it && begins_with(path, last->path) ? last : NULL;
}

/* No link is followed in the last step. */
static bool path_of_name(int folder, const char *path, char *into) {
    char *copy = table->task.path, *end = append_text(copy, copy + PATH_BYTES, path), *name;
    while (end > copy + 1 && end[-1] == '/')
        *--end = '\0';
    for (name = end; name > copy && name[-1] != '/';)
        name--;
    char first = *name;
    *name = '\0';
    size_t length = path_of_folder(folder, copy, into);
    if (!length)
        return false;
    *name = first;
    char *at = length > 1 ? append_text(into + length, into + PATH_BYTES, "/") : into + 1;
    return append_text(at, into + PATH_BYTES, name) < into + PATH_BYTES - 1;
}

/* With no link in it. `exists` says that there is a file behind any link at its end. */
bool resolve(struct target target, bool exists, char *into) {
    if (!target.path)
        return path_of(target.fd, into);
    if (exists && target.follow)
        return path_at(target.fd, target.path, into);
    for (int links = 0; path_of_name(target.fd, target.path, into); links++) {
        char *next = table->spare;
        size_t parent = parent_length(into) + 1;
        long size =
            target.follow ? CALL(SYS_readlink, into, next + parent, PATH_BYTES - 1 - parent) : 0;
        if (size <= 0 || links == 40)
            return true;
        __builtin_memcpy(next, into, parent);
        next[parent - 1] = '/', next[parent + size] = '\0';
        target.path = next[parent] == '/' ? next + parent : next;
    }
    return false;
}

/* NFS gives such a name to a file that was deleted while it was open. */
bool is_deleted(const char *path) {
    size_t length = length_of(path), name = parent_length(path);
    return (length > 10 && begins_with(path + length - 10, " (deleted)")) ||
           (length - name == 29 && begins_with(path + name, "/.nfs"));
}

bool is_ignored(const char *path) {
    if (is_inside(path, "/dev") && !is_inside(path, "/dev/shm"))
        return true;
    for (const char *step = path; *step; step++)
        if (*step == '.' && step > path && begins_with(step - 1, "/.reprise-undo-"))
            return true;
    return folder_holding(path, stretch()->ignored, sizeof stretch()->ignored);
}

/* MOST_ROOTS if there is none yet. */
uint32_t known_root(const char *folder, const struct status *status) {
    for (uint32_t index = 0; index < table->roots_used && index < MOST_ROOTS; index++) {
        const struct root *root = &table->roots[index];
        if (root->device == status->device && root->mount == status->mount &&
            is_inside(folder, root->top))
            return index;
    }
    return MOST_ROOTS;
}

/* The index of its root, NO_LOG if it needs none, or NO_PLACE if none can be kept. */
int root_of(const char *path) {
    struct status parent;
    char *folder = table->task.path;
    size_t length = parent_length(path) % PATH_BYTES;
    __builtin_memcpy(folder, path, length), folder[length] = '\0';
    const struct folder *last = folder_of(path);
    if (is_ignored(path))
        return NO_LOG;
    if (last)
        parent.device = last->device, parent.mount = last->mount;
    else if (look(AT_FDCWD, folder, DONT_SYNC, &parent))
        return NO_LOG;
    uint32_t index = known_root(folder, &parent);
    if (index == MOST_ROOTS)
        index = perform(FIND_ROOT, 0) - 1;
    return index >= MOST_ROOTS ? NO_PLACE : table->roots[index].unlogged ? NO_LOG : (int)index;
}

/* Renaming a folder changes what many paths mean, so it makes all these entries lapse. */
struct entry *name_entry(const char *path, size_t length, bool make) {
    return find_entry(hash_of(path, length, table->renames), NAME_KEY | length, make);
}

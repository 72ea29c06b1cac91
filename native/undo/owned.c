/* Which paths in the node's shared scratch folders are the job's. Kept from its first moment.
 *
 * A folder that the job made stands for all that is in it. */
#include "changes.h"

enum { UNIT = 64, UNITS = OWNED_BYTES / UNIT - PATH_BYTES / UNIT - 2 };

bool is_watched(const char *path) {
    const char *folder = folder_holding(path, table->watched, sizeof table->watched);
    return folder && path[length_of(folder)];
}

static uint64_t mark_of(uint64_t device, uint64_t mount, uint64_t inode, uint64_t born) {
    uint64_t identity[] = {device, mount, inode, born};
    return hash_of((char *)identity, sizeof identity, LOAD(table->ticks));
}

/* Of the folder in which a name was last resolved, if that is this path's. */
void note_unwatched(const char *path) {
    const struct folder *folder = folder_of(path);
    if (folder)
        STORE(table->unwatched[folder->inode % MOST_FOLDERS],
              mark_of(folder->device, folder->mount, folder->inode, folder->born));
}

/* Without the lock. False if it is not known. */
bool is_unwatched(struct target target) {
    char folder[256];
    struct status found;
    size_t length = length_of(target.path);
    while (length && target.path[length - 1] == '/')
        length--;
    while (length && target.path[length - 1] != '/')
        length--;
    if (length + 2 > sizeof folder)
        return false;
    __builtin_memcpy(folder, target.path, length), folder[length] = '.', folder[length + 1] = '\0';
    return !look(target.fd, folder, DONT_SYNC, &found) &&
           LOAD(table->unwatched[found.inode % MOST_FOLDERS]) ==
               mark_of(found.device, found.mount, found.inode, found.born);
}

/* By its path without links, as changes are known. */
void watch(const char *folder) {
    char *at = table->watched, *end = at + sizeof table->watched - 1;
    if (!resolve((struct target){AT_FDCWD, folder, true}, true, table->path) || !table->path[1] ||
        folder_holding(table->path, at, end - at))
        return;
    table->ticks++; /* No mark holds any more. */
    while (at < end && *at)
        at += length_of(at) + 1;
    if (at + length_of(table->path) + 1 < end)
        append_text(at, end, table->path);
    else
        table->owned_lost = true;
}

static struct owned *owned_at(uint32_t unit) {
    return (struct owned *)(table->owned + (size_t)(unit % UNITS) * UNIT);
}

/* The link that leads to the first `length` bytes of the path, or else the one that ends its chain.
 */
static uint32_t *link_to(const char *path, size_t length) {
    uint32_t *link = &table->owned_buckets[hash_of(path, length, 0) % (BUCKETS / 4)];
    for (; *link; link = &owned_at(*link)->next)
        if (length_of(owned_at(*link)->path) == length && begins_with(path, owned_at(*link)->path))
            break;
    return link;
}

void own(const char *path, enum owned_kind kind) {
    if (!is_watched(path))
        return;
    size_t length = 1;
    uint32_t *link;
    for (;; length++) {
        if (path[length] && path[length] != '/')
            continue;
        link = link_to(path, length);
        if (*link && owned_at(*link)->kind == MADE)
            return;
        if (!path[length])
            break;
    }
    if (*link) {
        owned_at(*link)->kind = kind;
        return;
    }
    uint32_t units = (sizeof(struct owned) + length + UNIT) / UNIT, unit = table->owned_free[units];
    if (unit) {
        table->owned_free[units] = owned_at(unit)->next;
    } else if (table->owned_used + units < UNITS) {
        unit = table->owned_used + 1;
        owned_at(unit)->units = units;
        table->owned_used += units;
    } else {
        table->owned_lost = true;
        return;
    }
    struct owned *made = owned_at(unit);
    append_text(made->path, made->path + length + 1, path);
    made->next = 0, made->kind = kind;
    STORE(*link, unit);
}

void disown(const char *path) {
    uint32_t *link = is_watched(path) ? link_to(path, length_of(path)) : NULL;
    if (!link || !*link)
        return;
    uint32_t unit = *link,
             *free = &table->owned_free[owned_at(unit)->units % (PATH_BYTES / UNIT + 2)];
    STORE(*link, owned_at(unit)->next);
    owned_at(unit)->kind = NOT_OWNED;
    owned_at(unit)->next = *free;
    *free = unit;
}

/* Where the log for a folder goes: into the store if that is on the same mount, and otherwise into
 * a hidden folder as far up as the user can write. */
#include "recorder.h"

#include <linux/magic.h>
#include <stdio.h>
#include <string.h>
#include <sys/statfs.h>
#include <sys/statvfs.h>
#include <unistd.h>

#define COUNT(array) (sizeof array / sizeof *array)

static const long KERNELS[] = {PROC_SUPER_MAGIC,    SYSFS_MAGIC,        CGROUP_SUPER_MAGIC,
                               CGROUP2_SUPER_MAGIC, DEBUGFS_MAGIC,      TRACEFS_MAGIC,
                               SECURITYFS_MAGIC,    SELINUX_MAGIC,      BPF_FS_MAGIC,
                               HUGETLBFS_MAGIC,     DEVPTS_SUPER_MAGIC, 0x19800202 /* mqueue */};
/* These stamp a file at the moment that it is written. */
static const long LOCAL[] = {EXT4_SUPER_MAGIC, XFS_SUPER_MAGIC,       BTRFS_SUPER_MAGIC,
                             TMPFS_MAGIC,      OVERLAYFS_SUPER_MAGIC, F2FS_SUPER_MAGIC,
                             0x2fc12fc1 /* ZFS */};

static bool is_among(long type, const long *types, size_t count) {
    while (count && types[count - 1] != type)
        count--;
    return count;
}

static bool is_listed(const char *text, const char *list) {
    while (*list && strcmp(list, text))
        list += strlen(list) + 1;
    return *list;
}

static bool shares_mount(const char *path, const struct status *other) {
    struct status status;
    return !look(AT_FDCWD, path, 0, &status) && status.device == other->device &&
           status.mount == other->mount;
}

/* Where others can write too, one of them may have made it first. */
static bool make_own_folder(const char *path) {
    struct stat status;
    if (mkdir(path, 0700) == 0)
        return true;
    return !lstat(path, &status) && S_ISDIR(status.st_mode) && status.st_uid == geteuid() &&
           !access(path, W_OK);
}

static bool find_place(const char *folder, const struct status *status, char *top, char *place) {
    if (*current.home && shares_mount(current.home, status))
        return strcpy(top, "/"), strcpy(place, current.home), true;
    const char *scratch = folder_holding(folder, table->watched, sizeof table->watched);
    for (size_t length = scratch ? strlen(scratch) : 1;
         length <= strlen(folder) && length < FOLDER_BYTES - 128; length++) {
        if (length > 1 && folder[length] && folder[length] != '/')
            continue;
        snprintf(top, length + 1, "%s", folder);
        int size = sprintf(place, "%s/.reprise-undo-%u", length > 1 ? top : "", geteuid());
        /* Another job removes it if it finds it empty. */
        for (int tries = 0; tries < 3 && shares_mount(top, status) && make_own_folder(place);
             tries++) {
            sprintf(place + size, "/%s", current.job);
            if (make_own_folder(place))
                return true;
            place[size] = '\0';
        }
        if (errno == ENOSPC || errno == EDQUOT)
            report_gap(top, "there is no room for a log");
    }
    return false;
}

/* Returns the new root's index plus one, or 0. */
uint32_t find_root(const char *folder) {
    struct status status;
    struct statfs system;
    char top[FOLDER_BYTES] = "/", place[FOLDER_BYTES];
    uint32_t index = table->roots_used;
    if (look(AT_FDCWD, folder, 0, &status) || statfs(folder, &system) < 0 ||
        system.f_flags & ST_RDONLY)
        return 0;
    if (known_root(folder, &status) < index) /* The shim's mounts have other ids than the job's. */
        return known_root(folder, &status) + 1;
    bool unlogged = is_among(system.f_type, KERNELS, COUNT(KERNELS)) ||
                    (is_listed("/", current.ignored) && shares_mount("/", &status));
    if (!unlogged && !find_place(folder, &status, top, place))
        return 0;
    if (index >= MOST_ROOTS)
        return report_gap(folder, "the job changes too many file systems"), 0;
    struct root *root = &table->roots[index];
    memset(root, 0, offsetof(struct root, notes));
    root->device = status.device, root->mount = status.mount, root->unlogged = unlogged;
    root->remote = !is_among(system.f_type, LOCAL, COUNT(LOCAL));
    strcpy(root->top, top);
    table->roots_used = index + 1;
    if (unlogged)
        return index + 1;
    bool is_new = !is_listed(place, current.known);
    int error = open_log(index, place, is_new);
    if (error) {
        root->unlogged = true;
        report_gap(place, strerror(error));
    } else if (is_new) {
        report();
        strcpy(table->report, place);
        table->report_sequence = current.sequence, table->report_is_gap = false;
        ADD(table->raised, 1);
        report();
    }
    return index + 1;
}

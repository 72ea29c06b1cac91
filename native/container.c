/* Working in a container, whose root directory is the job's to furnish. */
#include "native.h"

#include <fcntl.h>
#include <limits.h>
#include <mntent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mount.h>
#include <unistd.h>

/* What the runtime has hidden in /proc, or bound onto itself to make it read-only. */
struct masks read_masks(void) {
    struct masks masks = {.old_proc = open("/proc", O_PATH | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC)};
    FILE *mounts = setmntent("/proc/self/mounts", "r");
    if (!mounts || masks.old_proc < 0)
        die("cannot read the container's mounts");
    for (struct mntent *found; (found = getmntent(mounts));) {
        if (strcmp(found->mnt_dir, "/proc") == 0 && strstr(found->mnt_opts, "hidepid="))
            masks.options = strdup(strstr(found->mnt_opts, "hidepid="));
        if (strncmp(found->mnt_dir, "/proc/", strlen("/proc/")) != 0)
            continue;
        if (!(masks.items = realloc(masks.items, (masks.count + 1) * sizeof *masks.items)))
            die("cannot read the container's mounts");
        masks.items[masks.count].path = strdup(found->mnt_dir);
        masks.items[masks.count++].rebound =
            strcmp(found->mnt_type, "proc") == 0 && strncmp(found->mnt_opts, "ro,", 3) == 0;
    }
    endmntent(mounts);
    return masks;
}

/* To the new /proc, which covers the old one. */
void apply_masks(struct masks masks) {
    unsigned long locked = MS_REMOUNT | MS_BIND | MS_RDONLY | MS_NOSUID | MS_NODEV | MS_NOEXEC;
    for (int i = 0; i < masks.count; i++) {
        const char *path = masks.items[i].path;
        bool rebound = masks.items[i].rebound;
        char old[PATH_MAX];
        snprintf(old, sizeof old, "/proc/self/fd/%d%s", masks.old_proc, path + strlen("/proc"));
        if (mount(rebound ? path : old, path, NULL, MS_BIND, NULL) < 0 ||
            (rebound && mount(NULL, path, NULL, locked, NULL) < 0))
            die("cannot mask %s for the job", path);
    }
}

/* The program is loaded in `own_root`. criu/confinement.c then takes it to the job's. */
void load_outside(int own_root) {
    char number[16];
    int jobs_root = open("/", O_PATH | O_DIRECTORY);
    snprintf(number, sizeof number, "%d", jobs_root);
    if (jobs_root < 0 || setenv("REPRISE_ROOT", number, 1) < 0 ||
        fchdir(own_root) < 0 || chroot(".") < 0)
        die("cannot leave the job's root directory");
}

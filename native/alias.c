/* Shows a job's new scratch folder at the path of its old one, which its user may not create.
 *
 * Nothing is made on the node. In the job's own mount namespace, the folder that holds both is
 * covered by a copy of its entries and one more. This gives the user no right: only a folder of
 * their own is shown, only under a name that nothing had, and setuid programs stop working. */
#include "native.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <unistd.h>

static int mount_fd(int source, const char *target) {
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", source);
    return mount(path, target, NULL, MS_BIND | MS_REC, NULL);
}

/* Into the current folder. Other jobs' entries come and go meanwhile, so one may be left out. */
static void copy_entry(int folder, const char *name) {
    struct stat status;
    char target[PATH_MAX] = "";
    int entry = openat(folder, name, O_PATH | O_NOFOLLOW | O_CLOEXEC);
    if (entry < 0 || fstat(entry, &status) < 0)
        return;
    if (readlinkat(entry, "", target, sizeof target - 1) > 0)
        symlink(target, name);
    else if ((S_ISDIR(status.st_mode) ? mkdir(name, 0) : mknod(name, S_IFREG, 0)) == 0)
        mount_fd(entry, name);
    close(entry);
}

/* By a path from `folder` that has no link and no way up in it. */
static int open_own_folder(int folder, char *path, uid_t owner) {
    struct stat status;
    for (char *name; (name = strsep(&path, "/"));)
        folder = openat(folder, strcmp(name, "..") ? name : "",
                        O_PATH | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    if (folder >= 0)
        errno = EPERM;
    return folder >= 0 && fstat(folder, &status) == 0 && status.st_uid == owner ? folder : -1;
}

/* Each must be new, and the first new to `folder` too. Ends in the last but one. */
static const char *make_path(int folder, char *path) {
    struct stat status;
    char *name = strsep(&path, "/");
    errno = EEXIST;
    if (fstatat(folder, name, &status, AT_SYMLINK_NOFOLLOW) == 0 || errno != ENOENT)
        return NULL;
    while (mkdir(name, 0755) == 0 && chmod(name, 0755) == 0) {
        if (!path)
            return name;
        if (chdir(name) < 0)
            break;
        name = strsep(&path, "/");
    }
    return NULL;
}

/* `order` is FOLDER//OLD//NEW, the last two relative to the first. `stage` is an empty folder. */
void alias_folder(char *order, uid_t owner, const char *stage) {
    char *old = strstr(order, "//"), *new = old ? strstr(old + 2, "//") : NULL, target[32];
    if (!new)
        die("cannot read the alias %s", order);
    *old = *new = 0, old += 2, new += 2;

    struct stat status, root;
    DIR *entries = opendir(order);
    if (!entries || fstat(dirfd(entries), &status) < 0 || stat("/", &root) < 0)
        die("cannot list %s", order);
    int folder = dirfd(entries), source = open_own_folder(folder, new, owner);
    if (source < 0 || (status.st_dev == root.st_dev && status.st_ino == root.st_ino))
        die("cannot use the scratch folder in %s", order);

    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) < 0 ||
        mount("reprise", stage, "tmpfs", MS_NOSUID | MS_NODEV, "mode=0700") < 0 || chdir(stage) < 0)
        die("cannot make a copy of %s", order);
    for (struct dirent *entry; (entry = readdir(entries));)
        copy_entry(folder, entry->d_name);
    const char *last = make_path(folder, old);
    if (!last || mount_fd(source, last) < 0)
        die("cannot give the scratch folder its old name in %s", order);

    chown(stage, status.st_uid, status.st_gid); /* Without root, those ids are not mapped. */
    snprintf(target, sizeof target, "/proc/self/fd/%d", folder);
    if (chmod(stage, status.st_mode & 0555) < 0 || chdir("/") < 0 ||
        mount(NULL, stage, NULL, MS_REMOUNT | MS_BIND | MS_RDONLY | MS_NOSUID | MS_NODEV, NULL) < 0 ||
        mount(stage, target, NULL, MS_MOVE, NULL) < 0)
        die("cannot cover %s", order);
    closedir(entries);
}

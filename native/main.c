#include "native.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

_Noreturn void die(const char *format, ...) {
    const char *reason = strerror(errno);
    char action[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(action, sizeof action, format, arguments);
    va_end(arguments);
    dprintf(2, "reprise: %s: %s\n", action, reason);
    _exit(EXIT_REFUSED);
}

void write_file(const char *path, const char *text) {
    int fd = open(path, O_WRONLY | O_CLOEXEC);
    if (fd < 0 || write(fd, text, strlen(text)) < 0)
        die("cannot write %s", path);
    close(fd);
}

void close_from(int lowest, int kept) {
    DIR *folder = opendir("/proc/self/fd");
    if (!folder)
        die("cannot list /proc/self/fd");
    for (struct dirent *entry; (entry = readdir(folder));) {
        int fd = atoi(entry->d_name);
        if (entry->d_name[0] != '.' && fd >= lowest && fd != kept && fd != dirfd(folder))
            close(fd);
    }
    closedir(folder);
}

int shell_status(int status) {
    return WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
}

/* Inside a job, a static program is handed init's libraries. They must reach no other job. */
static void drop_library(const char *pattern) {
    char *list = getenv("LD_PRELOAD"), *last = list ? strrchr(list, ':') : NULL;
    const char *name = last ? last + 1 : list;
    int length = 0;
    if (!name || sscanf(name, pattern, &length) < 0 || !length || name[length])
        return;
    if (last)
        *last = '\0';
    else
        unsetenv("LD_PRELOAD");
}

int main(int argc, char **argv) {
    if (argc < 1)
        return EXIT_REFUSED;
    drop_library("/proc/%*d/fd/6%n"), drop_library("/proc/%*d/fd/9%n");
    if (strcmp(argv[0], "reprise-init") == 0)
        return init_main(argc, argv);
    if (strcmp(argv[0], "reprise-enter") == 0)
        return enter_main(argc, argv);
    if (strcmp(argv[0], "reprise-apptainer") == 0)
        return apptainer_main(argc, argv);
    if (argc == 4 && strcmp(argv[1], "reprise-hold") == 0) /* Apptainer chooses its name. */
        return hold_main(argv);
    /* CRIU starts its hook by path, with no arguments. */
    const char *action = getenv("CRTOOLS_SCRIPT_ACTION");
    return action && argc == 1 ? hook_main(action) : launcher_main(argv);
}

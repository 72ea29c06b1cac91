/* An audit library (rtld-audit(7)) that takes CRIU into a container once it has been loaded.
 *
 * CRIU must share the job's root directory, but a program that starts there obeys the job's
 * /etc/ld.so.preload. So it starts in the agent's, and moves just before main(). From then on it
 * can load only plugins, from its current folder, which is the agent's and read-only.
 *
 * The loader goes on without an audit library that fails to load. CRIU then fails, since it looks
 * for its stream socket in that current folder. */
#include <errno.h>
#include <linux/capability.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

static const char PLUGINS[] = "/proc/self/cwd/plugins/";
static bool inside;

static uint64_t given(const char *variable) {
    const char *text = getenv(variable);
    if (!text)
        _exit(125);
    return strtoull(text, NULL, 10);
}

unsigned la_version(unsigned version) {
    return 1;
}

char *la_objsearch(const char *name, uintptr_t *cookie, unsigned flag) {
    bool plugin = !strncmp(name, PLUGINS, strlen(PLUGINS)) && !strchr(name + strlen(PLUGINS), '/');
    return !inside || plugin ? (char *)name : NULL;
}

void la_preinit(uintptr_t *cookie) {
    int root = given("REPRISE_ROOT"), folder = given("REPRISE_FOLDER");
    uint64_t kept = given("REPRISE_CAPABILITIES");
    struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
    struct __user_cap_data_struct sets[2];
    bool moved = fchdir(root) == 0 && chroot(".") == 0 && fchdir(folder) == 0 &&
                 close(root) == 0 && syscall(SYS_capget, &header, sets) == 0;
    for (int half = 0; moved && half < 2; half++) {
        sets[half].effective = sets[half].permitted &= kept >> 32 * half;
        sets[half].inheritable = 0;
    }
    if (!moved || syscall(SYS_capset, &header, sets) < 0) {
        dprintf(2, "reprise: cannot take CRIU into the container: %s\n", strerror(errno));
        _exit(125);
    }
    inside = true;
}

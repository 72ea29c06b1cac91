/* `reprise` itself: starts the Python program `_reprise` beside it, shielded from the variables
 * with which conda and modules steer Python, the loader and gRPC. They are renamed rather than
 * dropped, and the shim gives them back to the job. */
#include "native.h"

#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

/* Both are read by reprise_shim/job_env.py. */
#define STASH "_REPRISE_JOB_"
#define IGNORED "_REPRISE_IGNORED_SIGNALS"

static bool steers_us(const char *variable) {
    static const char *const prefixes[] = {
        "PYTHON", "LD_", "GRPC_", "PROTOCOL_BUFFERS", "OPENSSL_", "MALLOC_ARENA_MAX="};
    for (size_t i = 0; i < sizeof prefixes / sizeof *prefixes; i++)
        if (strncmp(variable, prefixes[i], strlen(prefixes[i])) == 0)
            return true;
    return false;
}

static char *joined(const char *first, const char *second) {
    char *text;
    if (asprintf(&text, "%s%s", first, second) < 0)
        die("cannot start");
    return text;
}

static char **preceded(char *first, char **words) {
    size_t count = 0;
    while (words[count])
        count++;
    char **all = calloc(count + 2, sizeof *all);
    if (!all)
        die("cannot start");
    all[0] = first;
    memcpy(all + 1, words, count * sizeof *all);
    return all;
}

/* Python changes some of these before any of our code runs. */
static char *ignored_signals(void) {
    static char text[64];
    unsigned long long mask = 0;
    struct sigaction action;
    for (int number = 1; number < 32; number++)
        if (sigaction(number, NULL, &action) == 0 && action.sa_handler == SIG_IGN)
            mask |= 1ULL << number;
    snprintf(text, sizeof text, IGNORED "=%llu", mask);
    return text;
}

/* Without the room, gRPC hangs or a library fails to load, and neither says why. */
static bool address_space_is_limited(void) {
    enum { LEAST_KIB = 1500000 };
    struct rlimit limit;
    if (getrlimit(RLIMIT_AS, &limit) < 0 || limit.rlim_cur == RLIM_INFINITY)
        return false;
    if (limit.rlim_cur / 1024 < LEAST_KIB) {
        dprintf(2, "reprise: `ulimit -v` is %llu, and Reprise needs %d kB of address space.\n"
                   "  Raise it, or limit only the job: reprise run -- bash -c 'ulimit -v N; CMD'\n",
                limit.rlim_cur / 1024, LEAST_KIB);
        exit(EXIT_REFUSED);
    }
    return true;
}

char **shielded_environment(void) {
    size_t count = 0;
    while (environ[count])
        count++;
    char **variables = calloc(count + 4, sizeof *variables);
    if (!variables)
        die("cannot start");
    for (size_t i = 0; i < count; i++)
        variables[i] = steers_us(environ[i]) ? joined(STASH, environ[i]) : environ[i];
    variables[count++] = ignored_signals();
    if (address_space_is_limited()) /* Each thread would reserve 64 MiB. */
        variables[count++] = "MALLOC_ARENA_MAX=2";
    const char *libraries = getenv("REPRISE_LD_LIBRARY_PATH");
    if (libraries)
        variables[count++] = joined("LD_LIBRARY_PATH=", libraries);
    return variables;
}

int launcher_main(char **argv) {
    for (int fd = 0; fd < 3; fd++)
        if (fcntl(fd, F_GETFD) < 0 && open("/dev/null", O_RDWR) < 0)
            die("cannot open /dev/null");
    if (argv[1] && strcmp(argv[1], "probe") == 0)
        return probe_main(argv + 2);
    if (getpid() == 1)
        stay_as_process_one();

    char **variables = shielded_environment();
    char folder[PATH_MAX] = "";
    if (readlink("/proc/self/exe", folder, sizeof folder - 1) < 0)
        die("cannot read /proc/self/exe");
    *strrchr(folder, '/') = '\0';
    argv[0] = joined(folder, "/_reprise");
    /* A script's first line cannot name a Python that moves with it, as the bundle's does. */
    char *python = joined(folder, "/_python");
    if (access(python, F_OK) == 0)
        argv = preceded(python, argv);
    execve(argv[0], argv, variables);
    die("cannot start %s or the Python on its first line, which every user must be able to read",
        argv[0]);
}

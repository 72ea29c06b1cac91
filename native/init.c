/* The root of what is dumped: a session leader and subreaper, so that orphans stay in the tree.
 *
 *     reprise-init [OPTION...] -- COMMAND...
 *
 *     -u            in a user namespace of its own
 *     -s            under seccomp filters
 *     -i MASK       with these signals ignored
 *     -p            write init's pid to descriptor 5, and close that
 *     -r LIBRARY    keep an undo log. Init is then a child of this process, its recorder
 *     -n LIBRARY    and preload this gate for NCCL too
 *     -t FILE       whose table is this new file
 *     -w FOLDER     and which notes what the job makes in this shared folder
 *
 * Descriptors 0 to 2 are the job's streams. Each byte read from CONTROL is a signal to pass on,
 * and its end means that the shim is gone. STATUS gets a zero byte once the job runs, and
 * later its wait status.
 *
 * This program is part of every checkpoint, so later shims must keep speaking this protocol. */
#include "native.h"
#include "undo/table.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

enum { CONTROL = 3, STATUS = 4, PID_REPORT = 5, FIRST_FREE = 7, TO_GROUP = 0x80 };

static _Noreturn void start_job(char **command, unsigned long long ignored) {
    sigset_t none;
    sigemptyset(&none);
    /* Not init's group: the kernel would not let an orphaned group stop. */
    setpgid(0, 0);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    for (int number = 1; number < 32; number++)
        signal(number, ignored >> number & 1 ? SIG_IGN : SIG_DFL);
    /* glibc's posix_spawn leaves its own two ignored, and libc refuses to touch them. */
    for (int number = 32; number < 34; number++)
        syscall(SYS_rt_sigaction, number, (long[8]){0}, NULL, sizeof(uint64_t));
    sigprocmask(SIG_SETMASK, &none, NULL);
    close(CONTROL);
    close(STATUS);
    execvp(command[0], command);
    if (errno == ENOEXEC) { /* A script without "#!", which a shell would run. */
        command[-3] = "/bin/sh", command[-2] = "-c", command[-1] = "\"$0\" \"$@\"";
        execv(command[-3], command - 3);
    }
    int status = errno == ENOENT ? 127 : 126;
    dprintf(2, "reprise: cannot run %s: %s\n", command[0], strerror(errno));
    _exit(status);
}

/* The children of each victim become ours, so this ends with the last descendant. */
static _Noreturn void end_all(void) {
    do {
        FILE *children = fopen("/proc/thread-self/children", "r");
        if (!children)
            break;
        for (int pid; fscanf(children, "%d", &pid) == 1;)
            kill(pid, SIGKILL);
        fclose(children);
    } while (wait(NULL) > 0);
    _exit(128 + SIGKILL);
}

/* The undo log ends with init, and must first have the output that the shim is still to write. */
static void await_relay(int fd) {
    enum { MOST_MILLISECONDS = 10000 };
    struct stat status;
    struct pollfd without_reader = {fd, 0, 0};
    if (fstat(fd, &status) < 0 || !S_ISFIFO(status.st_mode))
        return;
    for (int waits = 0, unread; waits < MOST_MILLISECONDS; waits++)
        if (ioctl(fd, FIONREAD, &unread) < 0 || !unread || poll(&without_reader, 1, 1))
            return;
}

static int supervise(pid_t job) {
    sigset_t child;
    sigemptyset(&child);
    sigaddset(&child, SIGCHLD);
    struct pollfd sources[] = {{CONTROL, POLLIN, 0}, {signalfd(-1, &child, 0), POLLIN, 0}};
    for (;;) {
        int status;
        for (pid_t pid; (pid = waitpid(-1, &status, WNOHANG)) > 0;)
            if (pid == job) {
                await_relay(1), await_relay(2);
                return write(STATUS, &status, sizeof status) < 0;
            }
        if (poll(sources, 2, -1) < 0)
            continue;
        struct signalfd_siginfo ignored;
        if (sources[1].revents && read(sources[1].fd, &ignored, sizeof ignored) < 0)
            continue;
        unsigned char order;
        if (sources[0].revents) {
            ssize_t count = read(CONTROL, &order, 1);
            if (count == 0)
                end_all();
            /* A job that has left its group still gets the signal itself. */
            if (count == 1 && (!(order & TO_GROUP) || kill(-job, order & ~TO_GROUP) < 0))
                kill(job, order & ~TO_GROUP);
        }
    }
}

int init_main(int argc, char **argv) {
    unsigned long long ignored = 0;
    struct undo_options undo = {.watched = calloc(argc, sizeof(char *))};
    bool filters = false, announces = false;
    sigset_t all;
    sigfillset(&all);
    sigprocmask(SIG_SETMASK, &all, NULL);
    signal(SIGCHLD, SIG_DFL);
    for (int option; (option = getopt(argc, argv, "usi:pr:n:t:w:")) != -1;) {
        switch (option) {
        case 'u': enter_own_user_namespace(), limit_capabilities(0); break;
        case 's': filters = true; break;
        case 'i': ignored = strtoull(optarg, NULL, 10); break;
        case 'p': announces = true; break;
        case 'r': undo.library = optarg; break;
        case 'n': undo.gate = optarg; break;
        case 't': undo.table_file = optarg; break;
        case 'w': undo.watched[undo.watched_count++] = optarg; break;
        default: return EXIT_REFUSED;
        }
    }
    if (optind < 3 || optind == argc)
        return EXIT_REFUSED;
    int report = announces ? fcntl(PID_REPORT, F_DUPFD, GATE_FD + 1) : -1;
    close_from(STATUS + 1, report); /* CRIU cannot dump one from another mount namespace. */
    if (undo.library)
        start_under_recorder(&undo, filters);
    if (announces)
        dprintf(report, "%d\n", getpid());
    close_from(FIRST_FREE, undo.gate ? GATE_FD : -1);
    if (filters) /* Last, so that a restore can put it in the place of the recorder's. */
        deny_unsavable();
    prctl(PR_SET_NAME, "reprise-init");
    if (setsid() < 0 || prctl(PR_SET_CHILD_SUBREAPER, 1) < 0)
        die("cannot lead a session");
    pid_t job = vfork();
    if (job < 0)
        die("cannot start the job");
    if (job == 0)
        start_job(argv + optind, ignored);
    /* vfork has waited for the exec, so from here on a checkpoint holds the job itself. */
    if (chdir("/") < 0 || write(STATUS, "", 1) < 0)
        end_all();
    return supervise(job);
}

/* Process 1 of the namespaces in which a job is restored. When it ends, all in them ends.
 *
 * It is nobody's child, so that neither worker nor agent has to outlive the job. On its link it
 * sends a byte (the kernel adds its pid), later CRIU's status, and then waits for a byte that lets
 * the job stay. Until then, closing the link ends it. */
#include "native.h"

#include <fcntl.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

/* Returns in the keeper. */
void start_keeper(const char *clock_offsets, const char *last_pid, bool contained) {
    if (clock_offsets) {
        if (unshare(CLONE_NEWTIME) < 0)
            die("cannot make a time namespace");
        write_file("/proc/self/timens_offsets", clock_offsets);
    }
    if (unshare(CLONE_NEWPID) < 0)
        die("cannot make a PID namespace");
    pid_t keeper = fork();
    if (keeper < 0)
        die("cannot start the keeper");
    if (keeper > 0)
        _exit(0);
    prctl(PR_SET_NAME, "reprise-keeper");
    if (setsid() < 0 || unshare(CLONE_NEWNS) < 0 ||
        mount(NULL, "/", NULL, MS_REC | MS_SLAVE, NULL) < 0)
        die("cannot make a mount namespace");
    struct masks masks = contained ? read_masks() : (struct masks){0};
    if (mount("proc", "/proc", "proc", MS_NOSUID | MS_NODEV | MS_NOEXEC, masks.options) < 0)
        die("cannot mount /proc for the job");
    /* CRIU and its hooks must not take an id that the job needs back. */
    write_file("/proc/sys/kernel/ns_last_pid", last_pid);
    apply_masks(masks);
}

void mount_private(const char *folder, uid_t owner) {
    char options[64];
    snprintf(options, sizeof options, "mode=0700,uid=%u", owner);
    if (mount("reprise", folder, "tmpfs", MS_NOSUID | MS_NODEV, options) < 0)
        die("cannot mount %s for the job", folder);
}

static unsigned char await_criu(pid_t criu, int link) {
    sigset_t child;
    sigemptyset(&child);
    sigaddset(&child, SIGCHLD);
    sigprocmask(SIG_BLOCK, &child, NULL);
    struct pollfd sources[] = {{link, POLLIN, 0}, {signalfd(-1, &child, 0), POLLIN, 0}};
    int status;
    while (waitpid(criu, &status, WNOHANG) != criu) {
        struct signalfd_siginfo ignored;
        if (poll(sources, 2, -1) > 0 &&
            (sources[0].revents || read(sources[1].fd, &ignored, sizeof ignored) < 0))
            _exit(1);
    }
    return shell_status(status);
}

/* CRIU opens the job's files by their paths, which the user can point anywhere, and it is still
 * there, with its capabilities, when the job begins to run. */
static void hide_own_memory(void) {
    struct stat cover;
    if (mount("/dev/null", "/proc/self/mem", NULL, MS_BIND, NULL) < 0 ||
        mount("/dev/null", "/proc/thread-self/mem", NULL, MS_BIND, NULL) < 0 ||
        stat("/proc/self/mem", &cover) < 0 || !S_ISCHR(cover.st_mode) ||
        stat("/proc/thread-self/mem", &cover) < 0 || !S_ISCHR(cover.st_mode))
        die("cannot hide CRIU's memory from the job");
}

/* Returns in the child that is to become CRIU. */
void start_criu_and_keep(int link, pid_t init, bool contained) {
    /* The keeper lacks the container's seccomp filter, so the job must not steer it. */
    if (contained)
        hide_own_memory(), prctl(PR_SET_DUMPABLE, 0);
    if (fcntl(link, F_SETFD, FD_CLOEXEC) < 0 || write(link, "", 1) < 0)
        die("cannot reach the worker");
    pid_t criu = fork();
    if (criu < 0)
        die("cannot start CRIU");
    if (criu == 0) {
        hide_own_memory();
        return;
    }
    close_from(0, link);
    unsigned char byte = await_criu(criu, link);
    limit_capabilities(0);
    if (write(link, &byte, 1) < 0 || byte || read(link, &byte, 1) != 1)
        _exit(1);
    close(link);
    /* What the job leaves running in the background may stay, unless init was killed. */
    int status;
    for (pid_t pid; (pid = wait(&status)) > 0;)
        if (pid == init && WIFSIGNALED(status))
            break;
    _exit(0);
}

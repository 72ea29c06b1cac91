/* Process 1 of the namespaces in which a job is restored. When it ends, all in them ends.
 *
 * It is nobody's child, so that neither worker nor agent has to outlive the job. On its link it
 * sends a byte (the kernel adds its pid). Sent one while CRIU holds the job, it becomes the job's
 * recorder and answers. Later it sends CRIU's status, and then waits for a byte that lets the job
 * stay. Until then, closing the link ends it. */
#include "native.h"

#include <fcntl.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

static sigset_t awaited;
static bool records;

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

/* So that the job gets its ptys' numbers back, whichever the node has in use. */
void mount_ptys(void) {
    unsigned long flags = MS_NOSUID | MS_NOEXEC;
    struct stat master, folder;
    /* The usual /dev/ptmx finds the folder beside it. One that is bound from there does not. */
    int is_bound = !lstat("/dev/ptmx", &master) && !stat("/dev/pts", &folder) && master.st_dev == folder.st_dev;
    if (mount("devpts", "/dev/pts", "devpts", flags, "newinstance,ptmxmode=666,mode=600") < 0 ||
        (is_bound && mount("/dev/pts/ptmx", "/dev/ptmx", NULL, MS_BIND, NULL) < 0))
        die("cannot mount /dev/pts for the job");
}

/* `order` is SOURCE//TARGET. No setuid program may be made to believe it. */
void cover_file(char *order) {
    char *target = strstr(order, "//");
    if (!target || (*target++ = '\0', prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)) < 0 ||
        mount(order, target, NULL, MS_BIND, NULL) < 0)
        die("cannot show the job %s", order);
}

/* Meanwhile it takes the listener that init offers, and lets CRIU's own calls pass. */
static unsigned char await_criu(pid_t criu, int link, pid_t init, uint64_t capabilities,
                                bool contained) {
    struct pollfd sources[] = {
        {link, POLLIN, 0}, {signalfd(-1, &awaited, 0), POLLIN, 0}, {-1, POLLIN, 0}};
    int status, listener = -1;
    while (waitpid(criu, &status, WNOHANG) != criu) {
        struct signalfd_siginfo signal;
        char order;
        if (poll(sources, 3, -1) <= 0)
            continue;
        if (sources[1].revents && read(sources[1].fd, &signal, sizeof signal) > 0 &&
            signal.ssi_signo == SIGUSR1 && signal.ssi_pid == (unsigned)init && listener < 0 &&
            !records)
            sources[2].fd = listener = take_listener(init, signal.ssi_int);
        if (sources[2].revents & POLLIN)
            answer_criu(listener);
        else if (sources[2].revents)
            sources[2].fd = -1;
        if (!sources[0].revents)
            continue;
        if (read(link, &order, 1) != 1 || records)
            _exit(1);
        record_restored(init, listener, capabilities, contained);
        records = true, sources[2].fd = -1;
        if (write(link, "", 1) < 0)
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
void start_criu_and_keep(int link, pid_t init, uint64_t jobs_capabilities, bool contained) {
    /* The keeper lacks the container's seccomp filter, so the job must not steer it. */
    if (contained)
        hide_own_memory(), prctl(PR_SET_DUMPABLE, 0);
    if (fcntl(link, F_SETFD, FD_CLOEXEC) < 0 || write(link, "", 1) < 0)
        die("cannot reach the worker");
    sigemptyset(&awaited), sigaddset(&awaited, SIGCHLD), sigaddset(&awaited, SIGUSR1);
    sigset_t before;
    sigprocmask(SIG_BLOCK, &awaited, &before);
    pid_t criu = fork();
    if (criu < 0)
        die("cannot start CRIU");
    if (criu == 0) {
        sigprocmask(SIG_SETMASK, &before, NULL);
        hide_own_memory();
        return;
    }
    close_from(0, link);
    unsigned char byte = await_criu(criu, link, init, jobs_capabilities, contained);
    if (!records)
        limit_capabilities(0);
    if (write(link, &byte, 1) < 0 || byte || read(link, &byte, 1) != 1)
        _exit(1);
    close(link);
    /* What the job leaves running in the background may stay, unless init was killed. */
    int status;
    for (pid_t pid; (pid = wait(&status)) > 0;) {
        if (pid != init)
            continue;
        if (WIFSIGNALED(status))
            for (kill(-1, SIGKILL); wait(NULL) > 0;)
                ;
        stop_recording();
    }
    _exit(0);
}

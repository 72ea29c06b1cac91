/* Giving a job its recorder: at its start a new parent for init, and after a restore the keeper. */
#include "recorder.h"

#include "../native.h"
#include "filter.h"

#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/utsname.h>
#include <sys/wait.h>
#include <time.h>

/* A restore takes the listener with pidfd_getfd, and from 5.8 one tells when it has no users. */
static bool kernel_can_trap(void) {
    struct utsname system;
    int major = 0, minor = 0;
    return !uname(&system) && sscanf(system.release, "%d.%d", &major, &minor) == 2 &&
           major * 1000 + minor >= 5009;
}

static int pass_descriptor(int link, int fd, bool sends) {
    _Alignas(struct cmsghdr) char rights[CMSG_SPACE(sizeof fd)] = {0};
    struct msghdr message = {.msg_iov = &(struct iovec){&(char){0}, 1},
                             .msg_iovlen = 1,
                             .msg_control = rights,
                             .msg_controllen = sends && fd < 0 ? 0 : sizeof rights};
    struct cmsghdr *header = (struct cmsghdr *)rights;
    if (sends) {
        *header = (struct cmsghdr){
            .cmsg_len = CMSG_LEN(sizeof fd), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
        memcpy(CMSG_DATA(header), &fd, sizeof fd);
        return sendmsg(link, &message, MSG_NOSIGNAL);
    }
    if (recvmsg(link, &message, 0) > 0 && message.msg_controllen)
        memcpy(&fd, CMSG_DATA(header), sizeof fd);
    return fd;
}

/* Leaves as init did, since the shim waits for this process. */
static _Noreturn void record_for(pid_t init, int link, const char *table_file) {
    prctl(PR_SET_NAME, "reprise-undo");
    setsid();
    int null = open("/dev/null", O_RDWR);
    for (int fd = 0; fd < 3; fd++)
        dup2(null, fd);
    close_from(3, link);
    int listener = pass_descriptor(link, -1, false), status = 0;
    if (chdir("/") < 0)
        die("cannot leave the job's folder");
    start_recording(-1, listener, init);
    close(link);
    while (waitpid(init, &status, 0) < 0 && errno == EINTR)
        ;
    stop_recording();
    if (table_file)
        unlink(table_file);
    struct pollfd users = {listener, POLLIN, 0};
    if (listener >= 0 && (poll(&users, 1, 0), !(users.revents & POLLHUP)) && fork() == 0)
        answer_to_the_end(listener), _exit(0);
    if (WIFSIGNALED(status))
        kill(getpid(), SIGKILL);
    _exit(WEXITSTATUS(status));
}

static void preload(int fd) {
    char *theirs = getenv("LD_PRELOAD"), *list;
    if (asprintf(&list, "%s%s%s%d", theirs ? theirs : "", theirs && *theirs ? ":" : "", table->init,
                 fd) < 0 ||
        setenv("LD_PRELOAD", list, true) < 0)
        die("cannot preload a library");
}

/* Returns in a child, which is to become init and holds the table and the library open. */
void start_under_recorder(const struct undo_options *options, bool filters) {
    int links[2], made = make_table(options->table_file, options->watched, options->watched_count);
    if (socketpair(AF_UNIX, SOCK_SEQPACKET, 0, links) < 0)
        die("cannot reach the recorder");
    pid_t init = fork();
    if (init < 0)
        die("cannot start init");
    if (init > 0)
        record_for(init, links[0], options->table_file);
    char self[16] = "", byte;
    if (readlink("/proc/self", self, sizeof self - 1) < 0)
        die("cannot read /proc/self");
    snprintf(table->init, sizeof table->init, "/proc/%s/fd/", self);
    int listener = -1;
    if (filters && kernel_can_trap() && atoi(self) == getpid() &&
        (listener = install_filter()) < 0 && errno == EACCES &&
        !prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
        listener = install_filter();
    table->filtered = listener >= 0;
    close(links[0]);
    if (pass_descriptor(links[1], listener, true) < 0 || read(links[1], &byte, 1) < 0)
        die("cannot reach the recorder");
    if (options->gate)
        preload(GATE_FD);
    preload(LIBRARY_FD);
    munmap(table, sizeof *table);
    close(links[1]), close(listener);
    int library = open(options->library, O_RDONLY), lifted = fcntl(made, F_DUPFD, LIBRARY_FD + 1);
    if (library < 0 || (library = fcntl(library, F_DUPFD, LIBRARY_FD + 1)) < 0 ||
        dup3(lifted, TABLE_FD, O_CLOEXEC) < 0 || dup3(library, LIBRARY_FD, O_CLOEXEC) < 0)
        die("cannot open %s", options->library);
    if (options->gate && ((library = open(options->gate, O_RDONLY)) < 0 ||
                          dup3(fcntl(library, F_DUPFD, GATE_FD + 1), GATE_FD, O_CLOEXEC) < 0))
        die("cannot open %s", options->gate);
}

/* The keeper lacks a container's own filter, and reads what the job writes into the table. */
static void confine(void) {
#define MAY(name) UNLESS(BPF_JEQ, SYS_##name, 1), ALLOW,
    struct sock_filter steps[] = {
        READ(arch, 0), BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, AUDIT_ARCH_X86_64, 1, 0),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
        READ(nr, 0),
        MAY(futex) MAY(ioctl) MAY(poll) MAY(statx) MAY(open) MAY(openat) MAY(close) MAY(read) MAY(write)
        MAY(pread64) MAY(pwrite64) MAY(lseek) MAY(fcntl) MAY(fstat) MAY(lstat) MAY(newfstatat) MAY(statfs)
        MAY(readlink) MAY(access) MAY(getdents64) MAY(getcwd) MAY(mkdir) MAY(linkat) MAY(unlink) MAY(unlinkat)
        MAY(fsync) MAY(fdatasync) MAY(ftruncate) MAY(copy_file_range) MAY(process_vm_readv) MAY(clock_gettime)
        MAY(nanosleep) MAY(restart_syscall) MAY(geteuid) MAY(kill) MAY(wait4) MAY(mmap) MAY(munmap) MAY(brk)
        MAY(mprotect) MAY(madvise) MAY(rt_sigprocmask) MAY(exit) MAY(exit_group)
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
    };
    struct sock_fprog filter = {sizeof steps / sizeof *steps, steps};
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) < 0 ||
        syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC, &filter))
        die("cannot confine the recorder");
}

/* From init, which CRIU has just made and criu/preloads/trap.c has put under the filter. */
int take_listener(pid_t init, int number) {
    int process = syscall(SYS_pidfd_open, init, 0),
        listener = syscall(SYS_pidfd_getfd, process, number, 0);
    if (listener < 0)
        die("cannot take the job's seccomp listener");
    close(process);
    return listener;
}

void answer_criu(int listener) {
    answer(listener, false);
}

/* In the keeper, while CRIU holds the job. From then on it has no right that the job lacks. */
void record_restored(pid_t init, int listener, uint64_t capabilities, bool contained) {
    char path[64];
    struct stat status;
    sprintf(path, "/proc/%d/fd/%d", init, TABLE_FD);
    int fd = open(path, O_RDWR | O_CLOEXEC);
    if (fd < 0 || fstat(fd, &status) < 0 || status.st_size != sizeof *table)
        die("cannot open the table of the undo log");
    limit_capabilities(capabilities);
    start_recording(fd, listener, init);
    close(fd);
    if (contained)
        confine();
}

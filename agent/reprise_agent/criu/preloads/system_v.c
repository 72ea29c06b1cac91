/* CRIU saves System V objects only with a whole IPC namespace, and the job shares its node's.
 *
 * So CRIU is made to see the job in a namespace of its own, with just the objects that the worker
 * names. At a restore it makes that namespace for real. See criu/system_v.py. */
#include "system_v.h"
#include "worker.h"

#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <stdarg.h>
#include <stdlib.h>
#include <sys/msg.h>
#include <sys/sem.h>
#include <sys/shm.h>
#include <sys/stat.h>
#include <sys/syscall.h>

enum kind { MEMORY, SEMAPHORES, QUEUE };

static struct { int kind, id; } *objects;
static ssize_t count = -1;

bool has_system_v_objects(int process) {
    struct stat own, given, list;
    if (syscall(SYS_newfstatat, AT_FDCWD, "/proc/self", &own, 0) < 0 ||
        syscall(SYS_fstat, process, &given) < 0 || own.st_ino == given.st_ino)
        return false;
    if (count < 0) {
        int fd = ask("system-v");
        count = 0;
        if (!syscall(SYS_fstat, fd, &list) && (objects = malloc(list.st_size)))
            count = pread(fd, objects, list.st_size, 0) / (ssize_t)sizeof *objects;
        close(fd);
    }
    return count > 0;
}

/* CRIU lists objects by their places, from 0. Returns the id at one, or else how many there are. */
static int nth(enum kind kind, int place) {
    int seen = 0;
    for (ssize_t n = 0; n < count; n++)
        if (objects[n].kind == kind && seen++ == place)
            return objects[n].id;
    return place < 0 ? seen : -1;
}

static int last_place(enum kind kind, int *total) {
    *total = nth(kind, -1);
    return *total ? *total - 1 : 0;
}

int shmctl(int id, int command, struct shmid_ds *data) {
    if (command == SHM_INFO)
        return last_place(MEMORY, &((struct shm_info *)data)->used_ids);
    if (command != SHM_STAT)
        return syscall(SYS_shmctl, id, command, data);
    return syscall(SYS_shmctl, id = nth(MEMORY, id), IPC_STAT, data) < 0 ? -1 : id;
}

int msgctl(int id, int command, struct msqid_ds *data) {
    if (command == MSG_INFO)
        return last_place(QUEUE, &((struct msginfo *)data)->msgpool);
    if (command != MSG_STAT)
        return syscall(SYS_msgctl, id, command, data);
    return syscall(SYS_msgctl, id = nth(QUEUE, id), IPC_STAT, data) < 0 ? -1 : id;
}

int semctl(int id, int number, int command, ...) {
    va_list rest;
    va_start(rest, command);
    void *data = va_arg(rest, void *);
    va_end(rest);
    if (command == SEM_INFO)
        return last_place(SEMAPHORES, &((struct seminfo *)data)->semusz);
    if (command != SEM_STAT)
        return syscall(SYS_semctl, id, number, command, data);
    return syscall(SYS_semctl, id = nth(SEMAPHORES, id), 0, IPC_STAT, data) < 0 ? -1 : id;
}

/* It is there already, and without root could not enter again. */
int setns(int fd, int kind) {
    return kind == CLONE_NEWIPC ? 0 : syscall(SYS_setns, fd, kind);
}
